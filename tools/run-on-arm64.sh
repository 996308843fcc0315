#!/bin/sh
# Runs a command in an emulated arm64 machine, with Debian 12's kernel and tools.
# The guest has no NIC. The command starts in /tmp, which is a copy of FOLDER.
#
# usage: run-on-arm64.sh FOLDER COMMAND
set -eu
folder=$1 command=$2 dir=$TWILL_CACHE/arm64
init=$(cd "$(dirname "$0")" && pwd)/vm-init.sh

# apt's state is all in the cache, so the machine's own is left as it is.
apt() {
	apt-get -qqy -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=root -o Debug::NoLocking=true \
		-o Dir::State="$dir" -o Dir::State::status=/dev/null -o Dir::Cache="$dir" -o Dir::Cache::archives="$dir" \
		-o Dir::Etc::SourceList="$dir/sources.list" -o Dir::Etc::SourceParts=/dev/null --no-install-recommends "$@"
}

# No maintainer script runs, so this makes the links that those would.
unpack() {
	echo "Fetching Debian for arm64 into $dir (about 150 MB, once)"
	rm -rf "$dir"
	mkdir -p "$dir/lists/partial" "$dir/partial" "$dir/initramfs/bin" "$dir/initramfs/modules"
	cd "$dir"
	echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $DEBIAN_MIRROR/debian bookworm main" >sources.list
	apt update
	apt install --download-only linux-image-arm64 busybox-static etcd-server iproute2 nftables iptables conntrack ethtool \
		bash dash coreutils findutils grep sed mount util-linux kmod netbase
	mkdir -p root/proc root/sys root/dev root/run root/opt root/tmp root/var/lib
	for name in bin sbin lib; do mkdir -p root/usr/$name && ln -s usr/$name root/$name; done
	for package in ./*.deb; do
		dpkg-deb --fsys-tarfile "$package" | tar -x -C root --keep-directory-symlink --exclude=sound --exclude=gpu --exclude=media --exclude=wireless --exclude=doc
	done
	for name in iptables ip6tables; do
		for suffix in "" -save -restore; do ln -s xtables-nft-multi "root/usr/sbin/$name$suffix"; done
	done
	release=$(ls root/lib/modules)
	depmod -b root "$release"
	cp root/bin/busybox initramfs/bin/
	cp "$init" initramfs/init
	modprobe -d root -S "$release" --show-depends -a virtio_pci virtio_rng 9pnet_virtio 9p overlay |
		awk '$1 == "insmod" && !seen[$2]++ { printf "%02d %s\n", ++n, $2 }' |
		while read -r order module; do cp "$module" "initramfs/modules/$order.ko"; done
	(cd initramfs && find . | cpio --quiet -o -H newc) >initrd
	rm ./*.deb
}
[ -e "$dir/initrd" ] || (unpack)

rm -f "$folder/passed"
cat >"$folder/script" <<SCRIPT
export PATH=/usr/sbin:/usr/bin
cp -r /run/tmp/. /tmp && cd /tmp
modprobe -a br_netfilter tun
uname -srm
$command && touch /run/tmp/passed
stty sane
echo o >/proc/sysrq-trigger
read -r never
SCRIPT
share() { echo "local,security_model=none,multidevs=remap,mount_tag=$1,path=$2"; }
qemu-system-aarch64 -machine virt -cpu cortex-a72 -smp 1 -m 2048 -nodefaults -no-reboot -display none -serial stdio \
	-device virtio-rng-pci -kernel "$dir"/root/boot/vmlinuz-* -initrd "$dir/initrd" \
	-append "console=ttyAMA0 quiet panic=-1 mitigations=off nowatchdog cryptomgr.notests script=/run/tmp/script" \
	-virtfs "$(share root "$dir/root"),readonly=on" -virtfs "$(share modules "$dir/root/lib/modules"),readonly=on" \
	-virtfs "$(share tmp "$folder")" </dev/null
[ -e "$folder/passed" ]
