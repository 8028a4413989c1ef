#!/usr/bin/env bash
# A one-node Slurm in DIRECTORY, until this script is stopped. It needs root, and Debian's slurm-wlm
# and munge. Point clients at it with SLURM_CONF=DIRECTORY/slurm.conf, and put DIRECTORY/bin on PATH.
# The node claims the CPUs and memory that the shipped profile asks for, and two GPUs that are
# only device files, so jobs compute on the CPU.
set -euo pipefail
directory=$(realpath "$1")
host=$(hostname -s)
mkdir -p "$directory"/{state,spool,bin}
read -r controller_port node_port < <(python3 -c '
import socket
print(*(s.getsockname()[1] for s in [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]))')

cat > "$directory/slurm.conf" <<END
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=$controller_port
SlurmdPort=$node_port
SlurmUser=root
AuthInfo=socket=$directory/munge.socket
StateSaveLocation=$directory/state
SlurmdSpoolDir=$directory/spool
SlurmctldPidFile=$directory/slurmctld.pid
SlurmdPidFile=$directory/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=$host NodeAddr=127.0.0.1 CPUs=8 RealMemory=64000 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
END
printf 'Name=gpu File=/dev/%s\n' null zero > "$directory/gres.conf"

export SLURM_CONF=$directory/slurm.conf
# Snakemake's plugin drops SLURM_CONF from a job's environment.
printf '#!/bin/bash\nSLURM_CONF=%q exec %q "$@"\n' "$SLURM_CONF" "$(command -pv srun)" > "$directory/bin/srun"
chmod +x "$directory/bin/srun"
trap 'scancel --user=root || true; kill $(jobs -p)' EXIT
mungekey --create --force --keyfile "$directory/munge.key"
munged --foreground --force --key-file "$directory/munge.key" --socket "$directory/munge.socket" \
    --pid-file "$directory/munge.pid" --seed-file "$directory/munge.seed" 2> "$directory/munge.log" &
until [ -S "$directory/munge.socket" ]; do sleep 0.2; done
slurmctld -D > "$directory/slurmctld.log" 2>&1 &
slurmd -D > "$directory/slurmd.log" 2>&1 &
for _ in $(seq 60); do
    [ "$(sinfo --noheader --format=%T 2> /dev/null)" = idle ] && { echo ready; wait; }
    sleep 0.5
done
exit 1
