"""The jobs that run on the ring. Each job's module also holds the function that drives it."""
