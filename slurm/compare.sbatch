#!/usr/bin/env bash
# Launches your job with each combination of values, all in this allocation, and times its steps.
#   sbatch --nodes=N compare.sbatch [--vary NAME=V1,V2]... -- COMMAND
#   sbatch --nodes=2 compare.sbatch --vary sms=16,32 -- torchrun pretrain_gpt.py --moe-flex-dispatcher-num-sms {sms}
# COMMAND runs once on each node, and torchrun is told the nodes, the GPUs and where to meet. A COMMAND that names srun
# runs once, as it is. If a script of yours calls srun, export an empty EPAUTOTUNE_LAUNCHER.
#SBATCH --job-name=epautotune-compare
#SBATCH --ntasks-per-node=1
# This brings all GPUs of each node. A request for them here would clash with yours, by --gres or --gpus-per-node.
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --output=%x-%j.out
#SBATCH --open-mode=append
#SBATCH --requeue
set -euo pipefail

refuse() {
  echo "epautotune: error: $*" >&2
  exit 2
}

[[ -n ${SLURM_JOB_ID:-} ]] || refuse "this is not a Slurm job. Submit it: sbatch --nodes=N compare.sbatch ARG..."
# sbatch runs a copy of this file. Slurm remembers the original, but gets a relative path wrong after --chdir.
script=$0
[[ $script == *.sbatch ]] || script=$(squeue -h -j "$SLURM_JOB_ID" -o %o | sed -n '1{s/\(\.sbatch\) .*/\1/;p}')
[[ -f $script ]] || script=$SLURM_SUBMIT_DIR/${script#"$PWD"/}
set +u # for `module` and the like
# shellcheck source=/dev/null
source "${EPAUTOTUNE_SLURM_DIR:-$(dirname "$script")}/site.sh"
set -u
python=${EPAUTOTUNE_PYTHON:-python3}
"$python" -c 'import epautotune' 2>/dev/null ||
  refuse "$python cannot import epautotune. Activate its environment before sbatch, or set EPAUTOTUNE_PYTHON."

# An exclusive job holds all of a node's GPUs, so a number that was asked for comes first.
nodes=$SLURM_JOB_NUM_NODES
asked=$(squeue -h -j "$SLURM_JOB_ID" -o %b | tr , '\n' | sed -n 's/.*gpu.*[:=]\([0-9][0-9]*\)$/\1/p' | sort -n | sed -n 1p)
gpus=${asked:-${SLURM_GPUS_ON_NODE:-0}}
if [[ -z $asked && ${SLURM_GPUS:-} =~ ([0-9]+)$ ]]; then
  gpus=$((BASH_REMATCH[1] / nodes))
  unset SLURM_GPUS
fi

# The first node's name need not resolve; its NodeAddr does. This script runs there, so it sees which ports are taken.
address=$(scontrol show node "$SLURM_JOB_NODELIST" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p' | sed -n 1p)
port=$((20000 + SLURM_JOB_ID % 10000))
while grep -qs ":$(printf %04X "$port") " /proc/net/tcp /proc/net/tcp6; do port=$((port + 1)); done
export MASTER_ADDR=$address MASTER_PORT=$port SLURM_EXPORT_ENV=ALL
# torchrun takes the defaults of its flags from these.
export PET_MASTER_ADDR=$address PET_MASTER_PORT=$port PET_NNODES=$nodes
export PET_NPROC_PER_NODE=${EPAUTOTUNE_RANKS_PER_NODE:-$((gpus > 0 ? gpus : 1))}

if [[ -z ${EPAUTOTUNE_LAUNCHER+set} && ! " $* " =~ [[:space:]/]srun[[:space:]] ]]; then
  [[ -z ${EPAUTOTUNE_IMAGE:-} ]] ||
    refuse "EPAUTOTUNE_IMAGE is not used here. Begin COMMAND with your own srun --container-image=..."
  step="srun --nodes=$nodes --ntasks=$nodes --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit=1"
  # A step inherits only what the job asked for: no GPUs from --exclusive alone.
  [[ -n $asked ]] || ((gpus == 0)) || step+=" --gpus-per-node=$gpus"
  # Without cgroups, Slurm loses the processes that a crashed task leaves behind. The keeper ends them.
  # shellcheck disable=SC2016 # each node expands its own SLURM_NODEID
  task=$(printf '%q ' bash -c 'PET_NODE_RANK=$SLURM_NODEID exec "$@"' bash "$python" -m epautotune.compare.keeper)
  export EPAUTOTUNE_LAUNCHER="$step $task"
fi
exec "$python" -m epautotune compare "$@"
