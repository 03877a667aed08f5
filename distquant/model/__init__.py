"""Reading a checkpoint, and running its parts one at a time."""
