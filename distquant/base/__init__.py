"""Plumbing that every layer uses: files, tensor files, progress and signals."""
