"""The commands that score results, and their reports."""
