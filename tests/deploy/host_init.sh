#!/usr/bin/env bash
# Process 1 of a test host: host_init.sh NAME DISK ETC [SHARED...]
# DISK becomes its /tmp, and the files in ETC cover those in /etc. Each SHARED directory stays where
# it is, read-only.
set -euo pipefail
name=$1 disk=$2 etc=$3
shift 3

hostname "$name"
ip link set lo up
for file in passwd hosts resolv.conf; do
  mount --bind "$etc/$file" "/etc/$file"
done
mount -t tmpfs none /dev/shm
mount -t tmpfs none /run
mkdir /run/sshd
cp "$etc"/{sshd_config,host_key,key,key.pub} /run/sshd
for shared; do
  target=$shared
  if [[ $shared == /tmp/* ]]; then
    target=$disk/${shared#/tmp/}
    mkdir -p "$target"
  fi
  mount --bind -o ro "$shared" "$target"
done
mount --rbind "$disk" /tmp
cd /

/usr/sbin/sshd -f /run/sshd/sshd_config -E /tmp/sshd.log
echo ready
# Waiting reaps the orphans that process 1 inherits.
while :; do
  sleep 3600 &
  wait
done
