#!/usr/bin/env bash
# Tunes unless a result is given or cached, then times it against the baseline, DeepEP's default and plain all-to-all.
#   sbatch --nodes=N bench.sbatch CONFIG [ARG...]
#   sbatch --nodes=2 bench.sbatch train.toml -o bench.json --html bench.html
#SBATCH --job-name=epautotune-bench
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
exec bash "${EPAUTOTUNE_SLURM_DIR:-$(dirname "$script")}/launch.sh" bench "$@"
