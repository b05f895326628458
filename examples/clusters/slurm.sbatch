#!/bin/bash
# Trains on as many of four nodes as Slurm can give, and goes back into the queue when it loses a
# node, is preempted or runs out of time. Its arguments are the program; see docs/elastic.md.
#
#   sbatch slurm.sbatch kerasperf train --flagfile=train.flags --results_dir=/mnt/runs/run
#
#SBATCH --nodes=1-4
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The workers get three minutes to save before the time is up.
#SBATCH --signal=TERM@180

# Only srun is told this. With --ntasks-per-node above, Slurm would give the fewest nodes.
workers_a_node=${WORKERS_A_NODE:-4}
# The most nodes times the workers of each. On fewer, the run stays the same.
export KERASPERF_VIRTUAL_WORKERS=${KERASPERF_VIRTUAL_WORKERS:-16}
most_restarts=20

# scancel and preemption signal this script too. It lets the workers save, and leaves the rest to
# Slurm, so that a cancelled job stays cancelled.
trap 'exit 143' TERM

srun --kill-on-bad-exit --ntasks-per-node="$workers_a_node" \
    --cpus-per-task=$((SLURM_CPUS_ON_NODE / workers_a_node)) "$@"
code=$?

# 2 is bad input, which another start would not cure.
if ((code != 0 && code != 2 && ${SLURM_RESTART_COUNT:-0} < most_restarts)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
