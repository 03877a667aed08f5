"""Where a model's files come from, and how each kind of checkpoint is read."""
