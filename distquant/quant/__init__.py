"""Plans, number formats, statistics and smoothing: pure functions of tensors."""
