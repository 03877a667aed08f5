"""The commands that make and check exports."""
