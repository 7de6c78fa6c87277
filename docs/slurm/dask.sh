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
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK  # which some versions of srun do not inherit
memory=${SLURM_MEM_PER_CPU:+$((SLURM_MEM_PER_CPU * SLURM_CPUS_PER_TASK))MiB}

# Only who has the job's key is admitted. Every node must see its folder, and only you can open that.
private=$(mktemp -d "${KEYS:-$HOME}/.volnet-job-XXXXXX")
# The workers end first, and then the scheduler.
trap 'for job in $(jobs -p | tac); do kill $job && wait $job || true; done; rm -rf "$private"' EXIT
export VOLNET_KEY=$private/key.pem DASK_TEMPORARY_DIRECTORY=$private
(
    umask 077
    openssl req -x509 -newkey rsa:2048 -nodes -days 365 -subj /CN=volnet -keyout "$VOLNET_KEY" -out "$private/cert"
    cat "$private/cert" >>"$VOLNET_KEY"
)
secure=(--tls-ca-file "$VOLNET_KEY" --tls-cert "$VOLNET_KEY" --tls-key "$VOLNET_KEY")
secure+=(--no-dashboard --preload volnet.jobs.executors.no_http)

dask scheduler --host "tls://$(hostname):${PORT:-0}" --scheduler-file "$private/scheduler.json" "${secure[@]}" &
until address=$(grep -so 'tls://[^"]*' "$private/scheduler.json"); do
    kill -0 $!  # ends the script if the scheduler could not start
    sleep 0.2
done
srun dask worker "$address" --nthreads "$SLURM_CPUS_PER_TASK" --memory-limit "${memory:-auto}" "${secure[@]}" &

volnet "$@" --scheduler "$address"
