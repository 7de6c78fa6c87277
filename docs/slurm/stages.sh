#!/bin/bash
# Plan a job once, and then run an array of shard.sh for each stage. Submit it from the folder that holds
# shard.sh, and again to finish what was killed. Ask for the memory that shard.sh asks for.
#
#   SHARDS=100 sbatch stages.sh segment affinities.zarr labels.zarr
#
#SBATCH --cpus-per-task=4
#SBATCH --mem=8G
#SBATCH --time=24:00:00
set -euo pipefail
shards=${SHARDS:-16}

# Store the plan if there is none, and list the stages that have tasks left.
stages_left() {
    volnet "$@" --shard "0/$shards" --stage plan --json | python3 -c '
import json, sys
for stage in json.load(sys.stdin)["stages"]:
    if stage["done"] < stage["tasks"]:
        print(stage["name"], stage["tasks"])
'
}

stages=$(stages_left "$@")
while read -r stage tasks && [ -n "$stage" ]; do
    sbatch --wait --array="0-$((tasks < shards ? tasks - 1 : shards - 1))" shard.sh "$@" --stage "$stage" </dev/null
done <<<"$stages"

# To sbatch --wait, a task that was cancelled in the queue has succeeded.
stages=$(stages_left "$@")
if [ -n "$stages" ]; then
    echo "The output is unfinished, since a task did not run. Submit this again." >&2
    exit 1
fi
