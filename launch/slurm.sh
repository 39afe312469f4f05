#!/bin/bash
# Runs dgjax on a Slurm cluster's GPUs. Activate an environment with dgjax[cuda], and then:
#
#   sbatch --nodes=2 launch/slurm.sh --config=configs/dispel_pacs.py --workdir=/shared/runs
#
# JAX gives each task the GPU of its local rank, so keep --ntasks-per-node equal to --gpus-per-node.
# Do not use --gpus-per-task, which hides the other GPUs and renumbers the one that is left.
#
# Three or four minutes before the time limit, the tasks get two minutes to save, and the job is requeued.
# `scancel --batch --signal=TERM JOB` stops it with the same two minutes. Plain `scancel` and `scontrol
# requeue` leave only the cluster's KillWait, and with `--full` srun kills the tasks before they save.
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

asked=
trap 'asked=${asked:-requeue}' USR1 # the time limit is near
trap 'asked=stop' TERM

# In the background, because bash runs a trap only between foreground commands.
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" dgjax "$@" --distributed &
step=$!
running() { kill -0 "$step" 2>/dev/null; }

wait "$step" # a trapped signal ends this early
status=$?
[[ $asked ]] || exit "$status"

# srun answers a SIGTERM of its own by killing the tasks, and a requeue leaves them only the cluster's
# KillWait. So signal the tasks alone, and give them two minutes to save before Slurm steps in.
# If Slurm is ending the job already, the tasks have their signal and scancel keeps trying: do not wait for it.
scancel --quiet --signal=TERM "$SLURM_JOB_ID" &
sender=$!
for _ in {1..120}; do
  running || break
  sleep 1
done
kill "$sender" 2>/dev/null
if ! running; then
  wait "$step"
  status=$?
fi
if ((status)) && [[ $asked == requeue ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
