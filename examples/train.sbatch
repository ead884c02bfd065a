#!/bin/bash
# A run that outlasts its time limit: it checkpoints ten minutes before the end, requeues itself and resumes.
# Submit it from a folder that all nodes share, with the environment that has fsdpqlora active.
#SBATCH --job-name=fsdpqlora
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=64g
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
run=output-$SLURM_JOB_ID

if [ -e "$run/run.json" ]; then
    srun fsdpqlora resume "$run"
else
    srun fsdpqlora train --model_name "${MODEL:-meta-llama/Llama-2-70b-hf}" --dataset "${DATASET:-alpaca}" \
        --output_dir "$run" "$@"
fi

# A failure has ended the script already. A run that SLURM stopped goes back in the queue; one that you stopped does not.
state=$(python -c 'import sys, fsdpqlora; print(fsdpqlora.Run(sys.argv[1]).state)' "$run")
if [ "$state" = stopped ] && grep -q SIGTERM "$run/logs/stop"; then
    scontrol requeue "$SLURM_JOB_ID"
fi
