#!/usr/bin/env bash
# sbatch [--nodes N --ntasks-per-node N --gpus-per-node N] launch/slurm.sbatch COMMAND...
# The job gets this shell's environment and folder. Set INTERFACE to choose the network.
#SBATCH --job-name=hvd-rasa
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -uo pipefail

[[ $# -gt 0 ]] || { echo "usage: sbatch launch/slurm.sbatch COMMAND..." >&2 && exit 2; }
if [[ -n ${INTERFACE:-} ]]; then
  export OMPI_MCA_btl_tcp_if_include=$INTERFACE OMPI_MCA_oob_tcp_if_include=$INTERFACE
  export NCCL_SOCKET_IFNAME=$INTERFACE
fi

# Each rank binds itself to its part of the job's cores, and to one GPU.
mpirun -np "$SLURM_NTASKS" --map-by node --rank-by slot --bind-to none \
  --mca odls_base_sigkill_timeout 5 "$@" &
job=$!

# Slurm requeues a job that is pre-empted or loses a node. Shortly before the time limit, this has
# the ranks write a snapshot and stop, and then requeues it too.
trap 'kill -USR1 $job; wait $job || scontrol requeue "$SLURM_JOB_ID"; exit' USR1
wait $job
