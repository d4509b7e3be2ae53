#!/bin/busybox sh
# A guest's first process. It runs the agent itself, or hands over to systemd on the disk.
set -e
/bin/busybox --install -s /bin
mkdir -p /dev /proc /sys /tmp /disk
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod "$module"; done

if [ "$1" = systemd ]; then
    until [ -b /dev/nvme0n1 ]; do sleep 0.1; done
    mount -t ext4 /dev/nvme0n1 /disk
    cp -a /etc /guest /work /disk
    umount /dev
    exec switch_root /disk /sbin/init
fi

chmod 1777 /tmp
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t cgroup2 cgroup /sys/fs/cgroup
ip link set lo up
exec /guest/agent
