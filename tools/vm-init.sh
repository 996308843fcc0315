#!/bin/busybox sh
# The first process of the lab's virtual machines. The guest's root is the
# host's, with changes kept in memory, and /run/tmp is shared both ways.
# The kernel's command line sets $script.
set -e
/bin/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done

share() { mkdir -p "$2" && mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$3" "$1" "$2"; }
memory() { mkdir -p "$1" && mount -t tmpfs -o mode=755 tmpfs "$1"; }

share root /host ro,cache=loose
memory /changes
mkdir -p /changes/upper /changes/work /guest
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work overlay /guest

mount -t proc proc /guest/proc
mount -t sysfs sysfs /guest/sys
mount -t devtmpfs devtmpfs /guest/dev
memory /guest/run
share tmp /guest/run/tmp rw
share modules /guest/usr/lib/modules ro,cache=loose
exec switch_root /guest /bin/sh "${script:?}"
