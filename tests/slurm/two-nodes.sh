#!/usr/bin/env bash
# Starts a private Slurm cluster on loopback, runs COMMAND with SLURM_CONF pointing at it, and takes it down.
# Its two nodes, left and right, each claim 8 GPUs that are null devices.
#   tests/slurm/two-nodes.sh sbatch --wait --nodes=2 --gpus-per-node=1 slurm/tune.sbatch configs/cpu_demo.toml
# Needs root, and Debian's slurmctld, slurmd, slurm-client and munge.
set -euo pipefail

home=$(mktemp -d -t slurm.XXXXXX)
daemons=()
export SLURM_CONF=$home/slurm.conf

take_down() {
  if ((${#daemons[@]})); then
    timeout 10 scancel --partition=test --signal=KILL --full || true
    kill "${daemons[@]}" || true
    wait
  fi
  rm -rf "$home"
}
trap take_down EXIT
trap 'exit 143' TERM INT

in_background() {
  "$@" </dev/null >>"$home/daemons.log" 2>&1 &
  daemons+=($!)
}

read -r controller_port left_port right_port < <(python3 -c '
import socket
sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
print(*(one.getsockname()[1] for one in sockets))')

chmod a+rx "$home"
for index in {0..7}; do mknod "$home/null$index" c 1 3; done
echo "Name=gpu File=$home/null[0-7]" >"$home/gres.conf"
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmUser=root
AuthInfo=socket=$home/munge.socket

SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$controller_port
SlurmctldPidFile=$home/controller.pid
StateSaveLocation=$home/controller
SlurmdPidFile=$home/%n.pid
SlurmdSpoolDir=$home/%n

# Listen on loopback alone, need no cgroups, and believe the CPUs and GPUs stated below.
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu

NodeName=left Port=$left_port NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 CPUs=16 Gres=gpu:8
NodeName=right Port=$right_port NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 CPUs=16 Gres=gpu:8
PartitionName=test Nodes=ALL Default=YES
END

mungekey --create --keyfile "$home/munge.key"
in_background munged --foreground --force --socket "$home/munge.socket" --key-file "$home/munge.key" \
  --pid-file "$home/munge.pid" --seed-file "$home/munge.seed"
for _ in {1..100}; do [[ -S $home/munge.socket ]] || sleep 0.1; done
in_background slurmctld -D
in_background slurmd -D -N left
in_background slurmd -D -N right

until [[ $(sinfo -h -t idle -o %D 2>/dev/null) == 2 ]]; do
  if ((SECONDS > 90 || $(jobs -rp | wc -l) < ${#daemons[@]})); then
    cat "$home/daemons.log" >&2
    echo "two-nodes.sh: Slurm did not start; its log is above" >&2
    exit 1
  fi
  sleep 0.3
done
"$@"
