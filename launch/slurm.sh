#!/bin/sh
# A Slurm batch job. Give its shape to sbatch, and the script after this file:
#
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8 --time=4:00:00 \
#       launch/slurm.sh examples/train.py
#
# Two minutes before the time limit every rank gets SIGUSR1, which ends a script that does not handle it.
# PYTHON names the interpreter that has syncnorm installed.
#SBATCH --job-name=syncnorm
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append

# With exec, the launcher is the process that Slurm warns.
exec "${PYTHON:-python3}" -m syncnorm launch "$@"
