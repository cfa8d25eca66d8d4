#!/usr/bin/env bash
# Runs the start-up hook, then trains.
#   sbatch --nodes=N train.sbatch CONFIG [ARG...]
#   sbatch --nodes=2 train.sbatch train.toml --metrics steps.jsonl
#SBATCH --job-name=epautotune-train
#SBATCH --ntasks-per-node=1
# This brings all GPUs of each node. A request for them here would clash with yours, by --gres or --gpus-per-node.
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=01:00:00
#SBATCH --output=%x-%j.out
#SBATCH --open-mode=append
#SBATCH --requeue
set -euo pipefail

# sbatch runs a copy of this file. Slurm remembers the original, but gets a relative path wrong after --chdir.
script=$0
[[ $script == *.sbatch ]] || script=$(squeue -h -j "$SLURM_JOB_ID" -o %o | sed -n '1{s/\(\.sbatch\) .*/\1/;p}')
[[ -f $script ]] || script=$SLURM_SUBMIT_DIR/${script#"$PWD"/}
exec bash "${EPAUTOTUNE_SLURM_DIR:-$(dirname "$script")}/launch.sh" train "$@"
