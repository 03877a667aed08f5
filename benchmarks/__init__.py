"""Benchmarks of distquant and its peers. `python -m benchmarks --help` lists the parts."""
