#!/bin/bash
# Runs a sweep on Ray under Slurm, with one stage on each GPU. Activate an environment with dgjax[cuda,ray]:
#
#   sbatch --nodes=2 launch/ray_slurm.sh --config=configs/dispel_pacs.py --workdir=/shared/runs
#
# Submit it again to resume. A lost node does not end the job, unless it is the first.
#
#SBATCH --job-name=dgjax-sweep
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=12:00:00
#SBATCH --no-kill

# Whoever can reach Ray can run code as you, so the job gets a token and a port of its own.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
port=$((20000 + SLURM_JOB_ID % 10000))
head=$(python -c 'import socket; print(socket.gethostbyname(socket.gethostname()))')
node=(python -m dgjax.experiments.ray_node --num-cpus="$SLURM_CPUS_PER_TASK" --block)
node+=(--min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0) # jobs may share a node

# This script runs on the job's first node, which becomes the head.
"${node[@]}" --head --port="$port" >&2 &
started=($!)
trap 'kill "${started[@]}" 2>/dev/null; wait' EXIT
until (: <"/dev/tcp/$head/$port") 2>/dev/null; do
  kill -0 "${started[0]}" 2>/dev/null || exit 1
  sleep 1
done

for name in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
  [[ $name == "$SLURMD_NODENAME" ]] && continue
  srun --nodes=1 --ntasks=1 --nodelist="$name" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    "${node[@]}" --address="$head:$port" >&2 &
  started+=($!)
done

dgjax sweep "$@" --ray="$head:$port"
