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

search_paths=(LD_LIBRARY_PATH PYTHONPATH)
declare -A before
for name in $(compgen -e); do before[$name]=${!name}; done
site_file=$(realpath "$(dirname "$0")/site.sh")
set +u # for `module` and the like
# shellcheck source=/dev/null
source "$site_file"
set -u
python=${EPAUTOTUNE_PYTHON:-python3}

# Under pyxis an image's own variables win, unless they are named. Name what site.sh assigns, and the job's other
# settings, but not where the host keeps its software.
overrides_image() {
  [[ " PATH ${search_paths[*]} " != *" $1 "* ]] || return 1
  grep -qE "^([^#]*[[:space:];])?$1=" "$site_file" && return
  case $1 in
    EPAUTOTUNE_* | *_CACHE_DIR) ;;
    *PATH | *HOME | *_DIR | *ROOT | *PREFIX | *_VERSION | *_PLUGIN | LD_* | *_LIB | *_INCLUDE | _* | *PWD) return 1 ;;
    NCCL_* | TORCH_NCCL_* | NVSHMEM_* | GLOO_* | EP_* | HYBRID_EP_* | FI_* | OFI_* | UCX_*) ;;
    *) [[ ${before[$1]-} != "${!1}" ]] ;;
  esac
}

# An exclusive job holds all of a node's GPUs, so a number that was asked for comes first. Before 26.05, Slurm lists
# --gres and --gpus-per-node side by side.
nodes=$SLURM_JOB_NUM_NODES
asked=$(squeue -h -j "$SLURM_JOB_ID" -o %b | tr , '\n' | sed -n 's/.*gpu.*[:=]\([0-9][0-9]*\)$/\1/p' | sort -n | sed -n 1p)
[[ -n $asked || ! ${SLURM_GPUS_PER_TASK:-} =~ ([0-9]+)$ ]] || asked=${BASH_REMATCH[1]}
gpus=${asked:-${SLURM_GPUS_ON_NODE:-0}}
if [[ -z $asked && ${SLURM_GPUS:-} =~ ([0-9]+)$ ]]; then
  ((BASH_REMATCH[1] % nodes == 0)) || refuse "--gpus=$SLURM_GPUS does not split evenly over $nodes nodes. Change it."
  gpus=$((BASH_REMATCH[1] / nodes))
  unset SLURM_GPUS
fi
per_node=${EPAUTOTUNE_RANKS_PER_NODE:-$gpus}
[[ $per_node =~ ^[1-9][0-9]*$ ]] ||
  refuse "cannot start '$per_node' ranks a node. Pass --gpus-per-node=N to sbatch, or set EPAUTOTUNE_RANKS_PER_NODE."

# One task a node, which sees all of its GPUs: DeepEP maps its peers' memory.
step=(srun --export=ALL --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit=1)
# A step inherits only what the job asked for: no GPUs from --exclusive alone, and an uneven spread from --gpus.
[[ -n $asked ]] || ((gpus == 0)) || step+=(--gpus-per-node="$gpus")
inside=(env) # never empty, which bash before 4.4 takes for unset
if [[ -n ${EPAUTOTUNE_IMAGE:-} ]]; then
  mounts=$PWD:$PWD${EPAUTOTUNE_MOUNTS:+,$EPAUTOTUNE_MOUNTS}
  if [[ -n ${EPAUTOTUNE_CACHE_DIR:-} ]]; then
    mkdir -p "$EPAUTOTUNE_CACHE_DIR"
    mounts+=,$EPAUTOTUNE_CACHE_DIR:$EPAUTOTUNE_CACHE_DIR
  fi
  named=EPAUTOTUNE_IMAGE
  for name in $(compgen -e); do
    if [[ $name != EPAUTOTUNE_IMAGE ]] && overrides_image "$name"; then named+=,$name; fi
  done
  # What site.sh adds to a search path goes before the image's own.
  for name in "${search_paths[@]}"; do
    added=${!name:-}
    added=${added/"${before[$name]-}"/}
    added=${added#:}
    # shellcheck disable=SC2016 # expanded in the container
    [[ -z $added ]] || inside+=(bash -c 'export "$0=$1${!0:+:${!0}}"; shift; exec "$@"' "$name" "${added%:}")
  done
  # The container has no name, as pyxis leaves a named one on each node after the job.
  step+=(--container-image="$EPAUTOTUNE_IMAGE" --container-env="$named"
    --container-mounts="$mounts" --container-mount-home --container-workdir="$PWD")
elif ! "$python" -c 'import epautotune' 2>/dev/null; then
  refuse "$python cannot import epautotune. Activate its environment before sbatch, or set EPAUTOTUNE_PYTHON."
fi

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
described=$(scontrol show node "$SLURM_JOB_NODELIST")
hosts=$(sed -n 's/.*NodeHostName=\([^ ]*\).*/\1/p' <<<"$described" | paste -sd,)
"${step[@]}" --nodes=1 --ntasks=1 "${inside[@]}" "$python" -m epautotune.cli.preflight "$hosts" "$per_node" "$@"

# The first node's name need not resolve; its NodeAddr does. This script runs there, so it sees which ports are taken.
address=$(sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p' <<<"$described" | sed -n 1p)
port=$((20000 + SLURM_JOB_ID % 10000))
while grep -qs ":$(printf %04X "$port") " /proc/net/tcp /proc/net/tcp6; do port=$((port + 1)); done

echo "epautotune: job $SLURM_JOB_ID, $nodes node(s) x $per_node rank(s), meeting at $address:$port" >&2
# SLURM_NODEID follows the node list, unlike SLURM_PROCID, so torchrun's node 0 is at that address.
# shellcheck disable=SC2016 # each node expands its own SLURM_NODEID
exec "${step[@]}" --nodes="$nodes" --ntasks="$nodes" "${inside[@]}" \
  bash -c 'exec "$0" -m torch.distributed.run --node-rank="$SLURM_NODEID" "$@"' "$python" \
  --nnodes="$nodes" --nproc-per-node="$per_node" --master-addr="$address" --master-port="$port" \
  --module -- epautotune "$@"
