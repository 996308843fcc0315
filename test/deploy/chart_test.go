package deploy

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"twill/deploy"
	"twill/subnet"
)

func TestManifestIsWhatTheChartGives(t *testing.T) {
	t.Parallel()
	// Objects, not text: releases of helm differ in their blank lines.
	want, err := deploy.Objects([]byte(render(t, "--values=../../deploy/manifest-values.yaml")))
	must(t, err)
	got, err := deploy.Objects(deploy.Manifest)
	must(t, err)
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("run `make manifest` (-chart +manifest):\n%s", diff)
	}
}

func TestFlannelsValuesBecomeNetConf(t *testing.T) {
	t.Parallel()
	for _, test := range []struct{ flag, want string }{
		{"--set=podCidr=auto,flannel.backend=null", `{"Backend": {"Type": "vxlan"}}`},
		{
			"--set=podCidr=10.0.0.0/12,podCidrv6=fd00::/48,flannel.enableNFTables=true",
			`{"Network": "10.0.0.0/12", "EnableIPv6": true, "IPv6Network": "fd00::/48", "EnableNFTables": true, "Backend": {"Type": "vxlan"}}`,
		},
		{
			"--set=podCidrv6=fd00::/48",
			`{"Network": "10.244.0.0/16", "EnableIPv6": true, "IPv6Network": "fd00::/48", "Backend": {"Type": "vxlan"}}`,
		},
		{
			"--set=podCidr=,podCidrv6=fd00::/48",
			`{"EnableIPv4": false, "EnableIPv6": true, "IPv6Network": "fd00::/48", "Backend": {"Type": "vxlan"}}`,
		},
		{
			`--set-json={"flannel": {"vni": 16000000, "backendPort": "4789", "GBP": true, "directRouting": "true", "mtu": 9000, "psk": "x"}}`,
			`{"Backend": {"Type": "vxlan", "VNI": 16000000, "Port": 4789, "GBP": true, "DirectRouting": true, "MTU": 9000}}`,
		},
		{
			`--set=flannel.backend=WireGuard,flannel.backendPort=1,flannel.backendPortv6=2,flannel.psk=a"b=,flannel.tunnelMode=auto,flannel.keepaliveInterval=25`,
			`{"Backend": {"Type": "wireguard", "ListenPort": 1, "ListenPortV6": 2, "PSK": "a\"b=", "Mode": "auto", "PersistentKeepaliveInterval": 25}}`,
		},
		{"--set=twill.encrypt=true,flannel.backendPort=4789,flannel.vni=2,flannel.mtu=9000", `{"Backend": {"Type": "wireguard", "MTU": 9000}}`},
		{"--set=twill.encrypt=true,flannel.backend=ipsec,flannel.psk=secret", `{"Backend": {"Type": "ipsec", "PSK": "secret"}}`},
		{"--set=flannel.backend=host-gw,flannel.backendPort=1", `{"Backend": {"Type": "host-gw"}}`},
		{
			"--set=twill.netConf.NoMasquerade={10.0.0.0/8},twill.netConf.Backend.Learning=true",
			`{"NoMasquerade": ["10.0.0.0/8"], "Backend": {"Type": "vxlan", "Learning": true}}`,
		},
	} {
		got := find[corev1.ConfigMap](t, render(t, test.flag), "ConfigMap").Data["net-conf.json"]
		if got, want := canonical(t, got), canonical(t, test.want); got != want {
			t.Errorf("%s\n got %s\nwant %s", test.flag, got, want)
		}
		if config, err := subnet.ParseConfig(test.flag, []byte(got)); err != nil {
			t.Error(err)
		} else if len(config.Warnings) > 0 {
			t.Errorf("%s: %q", test.flag, config.Warnings)
		}
	}
}

func TestUnusedFeaturesGiveUpTheirPrivileges(t *testing.T) {
	t.Parallel()
	// Unquoted, as people write it, off reaches the chart as false.
	manifest := render(t, "--set=twill.fastPath=false,twill.networkPolicy=off")
	agent := find[appsv1.DaemonSet](t, manifest, "DaemonSet").Spec.Template.Spec.Containers[0]
	if mode := variable(agent, "FLANNELD_FAST_PATH"); mode != "off" {
		t.Errorf("the fast path is %q", mode)
	}
	if got := agent.SecurityContext.Capabilities.Add; !slices.Equal(got, []corev1.Capability{"NET_ADMIN", "NET_RAW", "NET_BIND_SERVICE", "SYS_ADMIN"}) {
		t.Errorf("the agent has the capabilities %s", got)
	}
	if strings.Contains(manifest, "networkpolicies") {
		t.Error("the manifest still asks for networkpolicies")
	}
}

// A runtime refuses such a container where the host's mount is not shared, as on Alpine.
func TestNoMountNeedsPropagation(t *testing.T) {
	t.Parallel()
	if strings.Contains(render(t), "mountPropagation") {
		t.Error("a mount asks for propagation")
	}
}

func TestOnlyIPsecAndExtensionGetTheSecondImage(t *testing.T) {
	t.Parallel()
	for flag, want := range map[string]bool{
		"--set=twill.netConf.Backend.Type=IPsec":                  true,
		"--set=flannel.backend=ipsec,twill.image=own.example/a:b": false,
		"--set=flannel.backend=extension":                         true,
		"--set=flannel.backend=wireguard":                         false,
	} {
		pod := find[appsv1.DaemonSet](t, render(t, flag), "DaemonSet").Spec.Template.Spec
		if image := pod.Containers[0].Image; strings.HasSuffix(image, "-ipsec") != want || pod.InitContainers[0].Image != image {
			t.Errorf("%s: the images are %s and %s", flag, pod.InitContainers[0].Image, image)
		}
	}
}

func TestBGPPasswordIsMountedWhereTheConfigNamesIt(t *testing.T) {
	t.Parallel()
	manifest := render(t, "--set=flannel.backend=bgp,twill.bgpPasswordSecret=routers")
	for _, want := range []string{`"PasswordFile": "/etc/twill/bgp/password"`, "mountPath: /etc/twill/bgp,", `secretName: "routers"`} {
		if !strings.Contains(manifest, want) {
			t.Errorf("the manifest lacks %s", want)
		}
	}
}

func TestChangedConfigRestartsTheAgents(t *testing.T) {
	t.Parallel()
	before := find[appsv1.DaemonSet](t, render(t), "DaemonSet")
	after := find[appsv1.DaemonSet](t, render(t, "--set=flannel.mtu=1400"), "DaemonSet")
	if cmp.Equal(before.Spec.Template, after.Spec.Template) {
		t.Error("the pod template is the same")
	}
}

func TestMisspelledModeIsRefusedByName(t *testing.T) {
	t.Parallel()
	out, err := template(t, "--set=twill.networkPolicy=enforced")
	if want := `twill.networkPolicy is "enforced"; set it to one of: enforce, audit, off`; err == nil || !strings.Contains(out, want) {
		t.Errorf("helm printed %q, want %q", out, want)
	}
}

func TestMisspelledKeyIsRefusedByName(t *testing.T) {
	t.Parallel()
	for _, key := range []string{"twill.networkpolicy", "networkPolicy", "flannel.tunnelFilter", "twill.monitoring.rule"} {
		if out, err := template(t, "--set="+key+"=audit"); err == nil || !strings.Contains(out, key[strings.LastIndex(key, ".")+1:]) {
			t.Errorf("%s: helm printed %.200q", key, out)
		}
	}
}

func TestDistributionGivesFoldersAndNetworkUnlessTheyAreSet(t *testing.T) {
	t.Parallel()
	manifest := render(t, "--set=twill.distribution=microk8s,flannel.cniBinDir=/plugins")
	for _, want := range []string{`"portmap"`, `"/var/snap/microk8s/current/args/cni-network"`, `"/plugins"`, `"Network": "10.1.0.0/16"`} {
		if !strings.Contains(manifest, want) {
			t.Errorf("the manifest lacks %s", want)
		}
	}
	if out, err := template(t, "--set=twill.distribution=k4s"); err == nil || !strings.Contains(out, "k0s, k3s") {
		t.Errorf("helm printed %.200q", out)
	}
}

func TestAdmissionPolicyIsLeftOutBeforeKubernetes130(t *testing.T) {
	t.Parallel()
	for version, want := range map[string]bool{"1.29.9": false, "v1.30.1-eks-1": true} {
		policy := find[admissionv1.ValidatingAdmissionPolicy](t, render(t, "--kube-version="+version), "ValidatingAdmissionPolicy")
		if got := policy != nil; got != want {
			t.Errorf("on %s the policy is present: %t, want %t", version, got, want)
		}
	}
}
