#!/bin/bash
# One run on every GPU of its nodes. It saves before the time limit, and queues itself again.
#   sbatch --nodes=2 --gpus-per-node=8 torchrun.sbatch experiment=cifar10_explicit
#SBATCH --ntasks-per-node=1 --time=04:00:00 --requeue --open-mode=append
#SBATCH --signal=B:USR1@120

# SIGUSR1 would kill torchrun, so it comes to this script, which sends SIGTERM in its place.
trap 'scancel --signal=TERM "$SLURM_JOB_ID"; wait; scontrol requeue "$SLURM_JOB_ID"' USR1
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=100  # seconds for the save, where torchrun would allow 30

first=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
srun torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
  --rdzv-backend=c10d --rdzv-endpoint="$first:29400" --rdzv-id="$SLURM_JOB_ID" \
  -m harness "$@" hydra.run.dir="runs/$SLURM_JOB_ID" &
wait $!
