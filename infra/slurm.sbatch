#!/usr/bin/env bash
# Starts Ray on a Slurm job's nodes, and runs one satdet command on it. With satdet's environment active:
#   sbatch --nodes=2 --gpus-per-node=4 --cpus-per-task=32 --time=12:00:00 infra/slurm.sbatch sweep dcat_modules --data ~/granules
# A minute before the time limit every training writes a checkpoint, and the same command resumes.
#SBATCH --job-name=satdet
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:TERM@60
set -euo pipefail

# Other users reach these nodes too, so Ray asks for a token. Only the job's own processes hold it.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

head=$(python -c 'from ray.util import get_node_ip_address; print(get_node_ip_address())')
port=$(python -c 'import socket, sys; print(socket.create_server((sys.argv[1], 0)).getsockname()[1])' "$head")
node=(--block --num-cpus="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" --num-gpus="${SLURM_GPUS_ON_NODE:-0}"
  --object-store-memory=500000000 --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0)
step=(srun --overlap --cpus-per-task="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" --quiet)

"${step[@]}" --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" ray start --head --port="$port" \
  --include-dashboard=false --temp-dir="/tmp/ray-$SLURM_JOB_ID" "${node[@]}" >/dev/null &
export RAY_ADDRESS=$head:$port
if ((SLURM_JOB_NUM_NODES > 1)); then
  others=$((SLURM_JOB_NUM_NODES - 1))
  "${step[@]}" --nodes=$others --ntasks=$others --exclude="$SLURMD_NODENAME" \
    ray start --address="$RAY_ADDRESS" "${node[@]}" >/dev/null &
fi

# A run's workers are chosen from the nodes that have joined.
timeout 300 python - <<'PYTHON' &
import os, time
import ray

ray.init(logging_level="error")
while sum(node["Alive"] for node in ray.nodes()) < int(os.environ["SLURM_JOB_NUM_NODES"]):
    time.sleep(1)
PYTHON
joining=$!
# This returns when the nodes have joined, or sooner if one of them ends.
if ! wait -n || kill -0 "$joining" 2>/dev/null; then
  echo "Ray did not start on every node. See above." >&2
  exit 1
fi

# In place of this shell, so that it gets Slurm's signal. Slurm ends Ray when it exits.
exec satdet "$@"
