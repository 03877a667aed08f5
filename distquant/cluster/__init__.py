"""Start a Ray cluster, on this machine or in a Slurm job, or join one that is running."""
