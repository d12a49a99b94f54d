# shellcheck shell=bash
# Shared by launch/mpirun and launch/horovodrun: takes the leading options off their arguments.
interface="" port=""
while [[ $# -gt 1 && $1 == -* ]]; do
  case $1 in
    --interface) interface=$2 ;;
    --ssh-port) [[ $2 =~ ^[0-9]+$ ]] && port=$2 || set -- ;;
    *) set -- ;;
  esac
  shift $(($# ? 2 : 0))
done

if [[ -n $interface ]]; then
  export OMPI_MCA_btl_tcp_if_include=$interface OMPI_MCA_oob_tcp_if_include=$interface
  export NCCL_SOCKET_IFNAME=$interface
fi
# mpirun and SSH give up on a host that is cut off just after the ranks have named it.
seconds=120
[[ ${HVD_RASA_TIMEOUT:-} =~ ([1-9][0-9]*) ]] && seconds=${BASH_REMATCH[1]}
export OMPI_MCA_oob_tcp_keepalive_time=2 OMPI_MCA_oob_tcp_keepalive_intvl=$((seconds / 100 + 2))
export OMPI_MCA_oob_tcp_keepalive_probes=$(((seconds + 8) / OMPI_MCA_oob_tcp_keepalive_intvl))
export OMPI_MCA_plm_rsh_agent="ssh ${port:+-p $port }-o ServerAliveInterval=5 -o ServerAliveCountMax=$((seconds / 5 + 3))"
# Ranks that are told to end get five seconds for a snapshot.
export OMPI_MCA_odls_base_sigkill_timeout=5
