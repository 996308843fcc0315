package bench

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/lab"
	"twill/subnet/kube"
)

// firstPeer leaves the first few subnets to real nodes.
const firstPeer = 16

// newWideCluster makes a cluster of one family, with room for 65,000 subnets.
func newWideCluster(b *testing.B, family lab.Family) *lab.Cluster {
	return lab.New(b, lab.Options{Families: []lab.Family{family}, Networks: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}})
}

func peerName(i int) string { return fmt.Sprintf("worker-%05d.eu-central-1.compute.internal", i) }

// barePeer returns a Node with the lease that its agent would publish, and little else.
func barePeer(c *lab.Cluster, i int) *corev1.Node {
	const prefix = kube.DefaultAnnotationPrefix + "/"
	family := c.Options.Families[0]
	cidr, address := c.Subnet(family, firstPeer+i).String(), fmt.Sprintf("172.16.%d.%d", i>>8, i&0xff)
	addressKey, dataKey := "public-ip", "backend-data"
	if family == lab.IPv6 {
		address, addressKey, dataKey = fmt.Sprintf("fd00:16::%x", i+1), "public-ipv6", "backend-v6-data"
	}
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: peerName(i), Annotations: map[string]string{
			prefix + "kube-subnet-manager": "true", prefix + "backend-type": "vxlan", prefix + addressKey: address,
			prefix + dataKey: fmt.Sprintf(`{"VNI":1,"VtepMAC":"02:00:00:00:%02x:%02x"}`, i>>8, i&0xff),
		}},
		Spec: corev1.NodeSpec{PodCIDR: cidr, PodCIDRs: []string{cidr}},
		Status: corev1.NodeStatus{Addresses: []corev1.NodeAddress{
			{Type: corev1.NodeInternalIP, Address: address}, {Type: corev1.NodeHostName, Address: peerName(i)},
		}},
	}
}

// realisticPeer adds what a kubelet reports of a cloud machine with 30 images.
func realisticPeer(c *lab.Cluster, i int) *corev1.Node {
	node := barePeer(c, i)
	node.Labels = map[string]string{
		corev1.LabelHostname: node.Name, corev1.LabelOSStable: "linux", corev1.LabelArchStable: "amd64",
		corev1.LabelInstanceTypeStable: "m6i.4xlarge", corev1.LabelTopologyRegion: "eu-central-1", corev1.LabelTopologyZone: "eu-central-1a",
	}
	node.Annotations["node.alpha.kubernetes.io/ttl"] = "300"
	node.Annotations["volumes.kubernetes.io/controller-managed-attach-detach"] = "true"
	status := &node.Status
	status.Capacity = corev1.ResourceList{
		"cpu": resource.MustParse("16"), "memory": resource.MustParse("64Gi"), "pods": resource.MustParse("110"),
		"ephemeral-storage": resource.MustParse("200Gi"), "hugepages-1Gi": {}, "hugepages-2Mi": {},
	}
	status.Allocatable = status.Capacity
	for _, kind := range []corev1.NodeConditionType{"NetworkUnavailable", "MemoryPressure", "DiskPressure", "PIDPressure", "Ready"} {
		status.Conditions = append(status.Conditions, corev1.NodeCondition{
			Type: kind, Status: corev1.ConditionFalse, LastHeartbeatTime: metav1.Now(), LastTransitionTime: metav1.Now(),
			Reason: "KubeletReports" + string(kind), Message: "the kubelet is posting this status",
		})
	}
	id := fmt.Sprintf("%.16x", sha256.Sum256([]byte(node.Name)))
	status.NodeInfo = corev1.NodeSystemInfo{
		MachineID: id, SystemUUID: id, BootID: id, KernelVersion: "6.12.0-1-cloud-amd64", OSImage: "Debian GNU/Linux 13 (trixie)",
		ContainerRuntimeVersion: "containerd://2.1.4", KubeletVersion: "v1.34.1", OperatingSystem: "linux", Architecture: "amd64",
	}
	for image := range 30 {
		name := fmt.Sprint("registry.example.com/platform/service-", image)
		status.Images = append(status.Images, corev1.ContainerImage{
			Names: []string{fmt.Sprintf("%s@sha256:%x", name, sha256.Sum256([]byte(name))), name + ":v1.24.3"}, SizeBytes: 80 << 20,
		})
	}
	return node
}
