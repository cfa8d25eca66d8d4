#!/usr/bin/env bash
# What the sbatch scripts share: runs `epautotune COMMAND CONFIG [ARG...]` with a rank for each GPU of the allocation.
set -euo pipefail

refuse() {
  echo "epautotune: error: $*" >&2
  exit 2
}

usage="sbatch --nodes=N ${1:-tune}.sbatch CONFIG [ARG...]"
[[ -n ${SLURM_JOB_ID:-} ]] || refuse "this is not a Slurm job. Submit it: $usage"
(($# >= 2)) || refuse "no CONFIG was given. Submit it again: $usage"

set +u # for `module` and the like
# shellcheck source=/dev/null
source "$(dirname "$0")/site.sh"
set -u
python=${EPAUTOTUNE_PYTHON:-python3}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

# An exclusive job holds all of a node's GPUs, so the number that was asked for comes first. With --gres on the
# command line, Slurm lists that beside the script's own request.
asked=$(squeue -h -j "$SLURM_JOB_ID" -o %b | tr , '\n' | sed -n 's/.*gpu.*[:=]\([0-9][0-9]*\)$/\1/p' | sort -n | sed -n 1p)
per_node=${EPAUTOTUNE_RANKS_PER_NODE:-${asked:-${SLURM_GPUS_ON_NODE:-0}}}
[[ $per_node =~ ^[1-9][0-9]*$ ]] ||
  refuse "cannot start '$per_node' ranks a node. Pass --gpus-per-node=N to sbatch, or set EPAUTOTUNE_RANKS_PER_NODE."

# One task a node, which sees all of its GPUs: DeepEP maps its peers' memory.
step=(srun --export=ALL --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit=1)
if [[ -n ${EPAUTOTUNE_IMAGE:-} ]]; then
  mounts=$PWD:$PWD${EPAUTOTUNE_MOUNTS:+,$EPAUTOTUNE_MOUNTS}
  if [[ -n ${EPAUTOTUNE_CACHE_DIR:-} ]]; then
    mkdir -p "$EPAUTOTUNE_CACHE_DIR"
    mounts+=,$EPAUTOTUNE_CACHE_DIR:$EPAUTOTUNE_CACHE_DIR
  fi
  step+=(--container-image="$EPAUTOTUNE_IMAGE" --container-name="epautotune-$SLURM_JOB_ID"
    --container-mounts="$mounts" --container-mount-home --container-workdir="$PWD")
elif ! "$python" -c 'import epautotune' 2>/dev/null; then
  refuse "$python cannot import epautotune. Activate its environment before sbatch, or set EPAUTOTUNE_PYTHON."
fi

nodes=$SLURM_JOB_NUM_NODES
described=$(scontrol show node "$SLURM_JOB_NODELIST")
hosts=$(sed -n 's/.*NodeHostName=\([^ ]*\).*/\1/p' <<<"$described" | paste -sd,)
"${step[@]}" --nodes=1 --ntasks=1 "$python" -m epautotune.cli.preflight "$hosts" "$per_node" "$@"

# The first node's name need not resolve; its NodeAddr does. This script runs there, so it sees which ports are taken.
address=$(sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p' <<<"$described" | sed -n 1p)
port=$((20000 + SLURM_JOB_ID % 10000))
while grep -qs ":$(printf %04X "$port") " /proc/net/tcp /proc/net/tcp6; do port=$((port + 1)); done

echo "epautotune: job $SLURM_JOB_ID, $nodes node(s) x $per_node rank(s), meeting at $address:$port" >&2
# shellcheck disable=SC2016 # each node expands its own SLURM_NODEID
exec "${step[@]}" --nodes="$nodes" --ntasks="$nodes" \
  bash -c 'exec "$0" -m torch.distributed.run --node-rank="$SLURM_NODEID" "$@"' "$python" \
  --nnodes="$nodes" --nproc-per-node="$per_node" --master-addr="$address" --master-port="$port" \
  --module -- epautotune "$@"
