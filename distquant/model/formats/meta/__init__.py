"""Meta's checkpoint format, which is both read and written."""
