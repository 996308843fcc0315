package cni_test

import (
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
	"twill/internal/lab/vm"
)

func TestServiceInIPVSComesBeforeAHostPort(t *testing.T) {
	t.Parallel()
	ipvsadm := sandbox.Tool(t, "ipvsadm")
	if vm.Rerun(t, vm.Linux61) {
		return
	}
	n := newNode(t)
	outside := n.connect()
	service := at(addr("10.96.0.1"), 443)
	n.Sh("modprobe ip_vs; ip link add kube-ipvs0 type dummy; ip address add %s dev kube-ipvs0", service.Addr())
	n.Sh("%[1]s -A -t %[2]s -s rr; %[1]s -a -t %[2]s -r %[3]s -m", ipvsadm, service, outside.Echo(lab.IPv4))
	// Nothing listens behind the host port at first, so an answer is the Service's.
	p, client := n.addPod(port{443, 80, "tcp", ""}), n.addPod()
	client.WaitDial("tcp", service)
	p.Serve(80)
	client.WaitDial("tcp", at(n.IPs[0], 443))
}
