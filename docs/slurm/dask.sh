#!/bin/bash
# A Dask cluster within one allocation, with a worker for each task. Submit it again to finish a killed job.
#
#   sbatch dask.sh infer run em.zarr affinities.zarr --dtype uint8
#
#SBATCH --ntasks=16
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=2G
#SBATCH --time=4:00:00
set -euo pipefail
address="tcp://$(hostname):${PORT:-8786}"
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK  # which some versions of srun do not inherit
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT

dask scheduler --host "$address" --no-dashboard --dashboard-address 127.0.0.1:0 &
srun dask worker "$address" --nthreads "$SLURM_CPUS_PER_TASK" --no-dashboard &

volnet "$@" --scheduler "$address"
