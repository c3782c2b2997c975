#!/bin/bash
# One run with a rank for each task. It saves before the time limit, and queues itself again.
#   sbatch --ntasks=4 --gpus=4 srun.sbatch experiment=cifar10_explicit
#SBATCH --time=04:00:00 --requeue --open-mode=append
#SBATCH --signal=USR1@120

srun python -m harness "$@" hydra.run.dir="runs/$SLURM_JOB_ID"
status=$?
if [ $status -eq 138 ]; then  # 128 + SIGUSR1: saved, and not finished
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
