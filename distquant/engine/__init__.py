"""The ring of workers, and the stages that run on it."""
