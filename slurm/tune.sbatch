#!/usr/bin/env bash
# Tunes on all GPUs of the allocation. Submitted again or requeued, it resumes from the journal.
#   sbatch --nodes=N tune.sbatch CONFIG [ARG...]
#   sbatch --nodes=2 tune.sbatch train.toml -o tuned.json
#SBATCH --job-name=epautotune-tune
#SBATCH --ntasks-per-node=1
# This brings all GPUs of each node. A request for them here would clash with yours, by --gres or --gpus-per-node.
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=00:30:00
#SBATCH --output=%x-%j.out
#SBATCH --open-mode=append
#SBATCH --requeue
set -euo pipefail

# sbatch runs a copy of this file. Slurm remembers the original, but gets a relative path wrong after --chdir.
script=$0
[[ $script == *.sbatch ]] || script=$(squeue -h -j "$SLURM_JOB_ID" -o %o | sed -n '1{s/\(\.sbatch\) .*/\1/;p}')
[[ -f $script ]] || script=$SLURM_SUBMIT_DIR/${script#"$PWD"/}
exec bash "${EPAUTOTUNE_SLURM_DIR:-$(dirname "$script")}/launch.sh" tune "$@"
