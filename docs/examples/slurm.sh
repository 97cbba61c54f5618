#!/bin/bash
# Trains on a Slurm cluster, and goes on after a preemption or the time limit:
#   sbatch [OPTIONS] slurm.sh COMMAND --run_dir=FOLDER [flags]
# One task is the ps, and the others are workers. Options given to sbatch override those below.
#SBATCH --job-name=tfdist
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=2G
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

# The run survives the loss of a worker, so that must not end the other tasks.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 tfdist "$@"
status=$?
if ((status == 143)); then # The tasks were warned of the time limit, and have saved. scancel ends this script first.
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
