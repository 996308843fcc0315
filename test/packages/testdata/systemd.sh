#!/bin/sh
# In a virtual machine: installs the archive in $1 as docs/install.md says, has
# systemd start twill's unit, and succeeds if the host can then ping $POD.
set -eu

ip link set eth0 up
ip address add "$ADDRESS/24" dev eth0
ip route add default via "$GATEWAY"
modprobe br_netfilter

mkdir /run/units
install "$1/twill" "$1/twill-cni" /usr/local/bin
cp "$1/twill.service" /run/units
printf '%s\n' "FLANNELD_ETCD_ENDPOINTS=http://$GATEWAY:2379" FLANNELD_IP_MASQ=true >/etc/default/twill

# These stand in for the rest of a system.
mkdir /run/units/twill.service.d
printf '[Service]\nStandardOutput=file:/dev/console\nTimeoutStartSec=5min\n' >/run/units/twill.service.d/test.conf
printf '[Unit]\nDefaultDependencies=no\n' >/run/units/sysinit.target
cat >/run/units/check.service <<UNIT
[Unit]
Wants=twill.service
After=twill.service
SuccessAction=exit-force
FailureAction=exit-force
[Service]
Type=oneshot
StandardOutput=file:/dev/console
ExecStart=grep FLANNEL_IPMASQ=true /run/flannel/subnet.env
ExecStart=sh -c 'for try in 1 2 3 4 5 6; do busybox ping -c1 -W10 $POD && exit; done'
ExecStart=touch /run/passed
UNIT

container=test SYSTEMD_UNIT_PATH=/run/units timeout -s KILL 10m \
	unshare --pid --kill-child --mount-proc /lib/systemd/systemd --unit=check.service || true
test -e /run/passed
