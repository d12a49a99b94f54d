#!/usr/bin/env bash
# sbatch [--nodes N --ntasks-per-node N --cpus-per-task N --gpus-per-node N] launch/slurm.sbatch COMMAND...
# The job gets this shell's environment and folder. Set INTERFACE to choose the network.
# A rank on a GPU needs about four CPUs, to prepare its batches while the GPU works.
#SBATCH --job-name=hvd-rasa
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -uo pipefail

[[ $# -gt 0 ]] || { echo "usage: sbatch launch/slurm.sbatch COMMAND..." >&2 && exit 2; }

# scancel signals every process. Open MPI 4 then gives the ranks this many seconds for a snapshot.
export OMPI_MCA_odls_base_sigkill_timeout=5
hvd-rasa run -np "$SLURM_NTASKS" ${INTERFACE:+--interface "$INTERFACE"} -- "$@" &
job=$!

# Slurm requeues a job that is pre-empted or loses a node. Shortly before the time limit, this has
# the ranks write a snapshot and stop, and then requeues it too.
trap 'kill -USR1 $job; wait $job || scontrol requeue "$SLURM_JOB_ID"; exit' USR1
# If this script ended at scancel's signal, Slurm would kill the ranks while they save.
trap 'kill -TERM $job; wait $job; exit' TERM
wait $job
