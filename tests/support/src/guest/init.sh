#!/bin/busybox sh
# A guest's first process. It hands over to systemd on the disk, or else to the agent.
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

mount_system() {
    chmod 1777 "$1/tmp"
    mount -t proc proc "$1/proc"
    mount -t sysfs sys "$1/sys"
    mount -t cgroup2 cgroup "$1/sys/fs/cgroup"
    ip link set lo up
}

if [ -f /guest/shares ]; then
    mkdir /host
    mount -t virtiofs -o ro host /host
    mount -t tmpfs -o mode=755 root /disk
    cd /disk
    cp -a /guest /work .
    mkdir -p dev proc root run sys tmp var/tmp
    ln -s usr/bin usr/lib usr/lib64 usr/sbin .
    while read -r path; do
        mkdir -p ".$path"
        mount -o bind "/host$path" ".$path"
    done </guest/shares
    # Reading the debug files of the host's libraries would take most of the time.
    if [ -d usr/lib/debug ]; then mount -t tmpfs empty usr/lib/debug; fi
    mount -o move /dev dev
    mkdir dev/pts dev/shm
    mount -t devpts pts dev/pts
    ln -s /proc/self/fd dev/fd
    mount_system /disk
    exec switch_root /disk /guest/agent
fi

mount_system /
exec /guest/agent
