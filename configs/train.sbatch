#!/bin/bash
# One run that takes longer than a job's time limit:  sbatch configs/train.sbatch DATA --minutes 600
# SLURM signals two minutes before the limit, segtrial checkpoints and exits with 75, and the job queues again.
# Ask for GPUs, a partition or an account on the command line:  sbatch --gres=gpu:2 configs/train.sbatch ...
#SBATCH --job-name=segtrial
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

segtrial train "$@" &
training=$!

stop_and_requeue() {
  kill -USR1 "$training"
  # segtrial stops only at a training step. If it is preparing or scoring, the job is requeued after a minute anyway,
  # and loses the work on one scan at most.
  timeout 60 tail --pid="$training" -f /dev/null && wait "$training" && exit 0
  scontrol requeue "$SLURM_JOB_ID"
}
trap stop_and_requeue USR1

wait "$training"
