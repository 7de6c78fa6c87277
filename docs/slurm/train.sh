#!/bin/bash
# Training with a worker for each task. Submit it again to resume.
#
#   sbatch train.sh train spec.yaml --out run --minutes 600
#
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=2G
#SBATCH --time=11:00:00
set -euo pipefail
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK  # which some versions of srun do not inherit

# This script runs on the node of task 0. The workers admit only who has ~/.config/volnet/key.pem.
export MASTER_ADDR=$(hostname) MASTER_PORT=${PORT:-$((20000 + SLURM_JOB_ID % 10000))} WORLD_SIZE=$SLURM_NTASKS
srun bash -c 'RANK=$SLURM_PROCID exec volnet "$@"' volnet "$@"
