#!/bin/bash
# Quantize a model on two nodes. Flags of sbatch override the lines below:
#
#   sbatch [--nodes=8 ...] quantize.sbatch MODEL RUN [--export TARGET ...]
#
#SBATCH --job-name=distquant-quantize
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=128G
#SBATCH --time=02:00:00
#SBATCH --output=distquant-%j.log
# Keep these: one task on each node, and a snapshot and a requeue before the time limit.
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

set -e
trap '' USR1 # Slurm's early warning is for the launcher, and must not kill this shell.
model=${1:?give MODEL and RUN}
run=${2:?give MODEL and RUN}

# `python` must be the one that has distquant. If it isn't where you submit, set it up here:
# module load cuda
# source ~/distquant-env/bin/activate

# --interface and --srun-arg go before the `--`.
exec python -m distquant.cluster.slurm_launcher -- quantize "$model" --out "$run" "${@:3}"
