#!/bin/bash
# Runs dgjax on a Slurm cluster's GPUs. Activate an environment with dgjax[cuda], and then:
#
#   sbatch --nodes=2 launch/slurm.sh --config=configs/dispel_pacs.py --workdir=/shared/runs
#
# JAX gives each task the GPU of its local rank, so keep --ntasks-per-node equal to --gpus-per-node.
# Do not use --gpus-per-task, which hides the other GPUs and renumbers the one that is left.
#
#SBATCH --job-name=dgjax
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180

# Shortly before the time limit, go back in the queue. Slurm then sends SIGTERM, for which dgjax saves.
trap 'scontrol requeue "$SLURM_JOB_ID"; woken=1' USR1

# In the background, because bash runs a trap only between foreground commands.
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" dgjax "$@" --distributed &
step=$!
woken=1
while ((woken)); do
  woken=0
  wait "$step"
  status=$?
done
exit "$status"
