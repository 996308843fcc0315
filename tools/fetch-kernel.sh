#!/bin/sh
# Unpacks one of Debian 12's kernels for the lab's virtual machines, without
# installing it: DIR gets vmlinux, an initramfs and the modules.
#
# usage: fetch-kernel.sh 6.1|6.12 DIR
set -eu
PATH=$PATH:/usr/sbin:/sbin
series=$1 dir=$2
init=$(cd "$(dirname "$0")" && pwd)/vm-init.sh

# DIR is current if these two scripts, as they are now, made it.
recipe=$(cat "$0" "$init" | cksum)
[ "$(cat "$dir/recipe" 2>/dev/null)" != "$recipe" ] || exit 0

meta=linux-image-$series-amd64
[ "$series" != 6.1 ] || meta=linux-image-amd64
package=$(apt-cache depends "$meta" 2>/dev/null |
	awk -v want="linux-image-$series." '$1 == "Depends:" && index($2, want) == 1 { print $2 }')
if [ -z "$package" ]; then
	echo "apt knows no Linux $series: the virtual machines need Debian 12 on amd64, and apt-get update" >&2
	exit 1
fi
release=${package#linux-image-}

echo "Fetching $package into $dir (about 100 MB and half a minute, once)"
mkdir -p "$(dirname "$dir")"
work=$(mktemp -d "$dir.XXXXXX")
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
cd "$work"
apt-get -qq -o APT::Sandbox::User=root download "$package" busybox-static:amd64
dpkg-deb -x busybox-static_*.deb busybox
dpkg-deb --fsys-tarfile linux-image-*.deb | tar -x --exclude=sound --exclude=gpu --exclude=media --exclude=wireless --exclude=ethernet
[ -d lib ] || mv usr/lib lib
depmod -b . "$release"

mkdir out
# Unpacking itself takes an emulated kernel seconds, so boot it unpacked. The
# header of the x86 boot protocol says where the payload is.
image=boot/vmlinuz-$release
field() { od -An -t"u$2" -j"$1" -N"$2" "$image"; }
tail -c +$((($(field 497 1) + 1) * 512 + $(field 584 4) + 1)) "$image" | head -c $(($(field 588 4) - 4)) >payload
xz -dc payload >out/vmlinux 2>/dev/null || zstd -qdc payload >out/vmlinux

mkdir -p initramfs/bin initramfs/modules
busybox=$(find "$work/busybox" -type f -path '*/bin/busybox')
cp "$busybox" initramfs/bin/
cp "$init" initramfs/init
modprobe -d . -S "$release" --show-depends -a virtio_pci virtio_rng 9pnet_virtio 9p overlay virtio_net virtio_blk |
	awk '$1 == "insmod" && !seen[$2]++ { printf "%02d %s\n", ++n, $2 }' |
	while read -r order module; do xz -dcf "$module" >"initramfs/modules/$order.ko"; done
(cd initramfs && find . | "$busybox" cpio -o -H newc 2>/dev/null) >out/initramfs

mv lib/modules out/
echo "$recipe" >out/recipe
rm -rf "$dir"
mv out "$dir"
