#!/usr/bin/env bash
# From the repository's root, with Rubrium's environment activated:
#   sbatch deploy/slurm.sbatch SCENARIO --data TASKS --out DIR
# Every node must see those paths. Submit the same line again to go on from the last checkpoint.
#SBATCH --job-name=rubrium
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if [[ " $* " != *" --out"[\ =]* ]]; then
  echo "usage: sbatch deploy/slurm.sbatch SCENARIO --out DIR [options of rubrium run]" >&2
  exit 2
fi

# This script runs on the first node. The port differs between jobs that share it.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" deploy/launch.sh \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=gpu \
  --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$(hostname):$((20000 + SLURM_JOB_ID % 10000))" \
  rubrium run "$@" --resume
