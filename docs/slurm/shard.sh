#!/bin/bash
# One share of a job for each task of a Slurm array. Submit it again to finish what was killed.
#
#   sbatch shard.sh infer run em.zarr affinities.zarr --dtype uint8
#   sbatch shard.sh segment affinities.zarr labels.zarr --steal    # all stages in one array
#
#SBATCH --array=0-15
#SBATCH --cpus-per-task=4
#SBATCH --mem=8G
#SBATCH --time=4:00:00
#SBATCH --requeue
set -euo pipefail

# volnet finds the cores and the memory that Slurm gave it.
exec volnet "$@" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"
