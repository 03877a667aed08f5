#!/bin/bash
# Run any distquant command on one node. Flags of sbatch override the lines below:
#
#   sbatch [--nodes=2 ...] command.sbatch eval RUN
#
#SBATCH --job-name=distquant
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=32G
#SBATCH --time=01:00:00
#SBATCH --output=distquant-%j.log
# Keep these: one task on each node, and a snapshot and a requeue before the time limit.
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

set -e
trap '' USR1 # Slurm's early warning is for the launcher, and must not kill this shell.

# `python` must be the one that has distquant. If it isn't where you submit, set it up here:
# module load cuda
# source ~/distquant-env/bin/activate

# --interface and --srun-arg go before the `--`.
exec python -m distquant.cluster.slurm_launcher -- "$@"
