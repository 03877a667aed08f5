"""Scoring quantized models against the float one: `eval`, the gate, sweeps and their reports."""
