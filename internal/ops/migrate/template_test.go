package migrate

import (
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"twill/deploy"
)

func parseTemplate(t *testing.T, text string) template {
	t.Helper()
	objects, err := deploy.Objects([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return template{objects[0].Object}
}

// hostPathAt returns the node's folder that the agent sees at a path.
func hostPathAt(t template, path string) string {
	return t.spec().find("volumes", "name", t.agent().find("volumeMounts", "mountPath", path).name()).at("hostPath").text("path")
}

func TestConversionFollowsTheNodesOwnFolders(t *testing.T) {
	flannel := parseTemplate(t, `
spec:
  aFieldOfTheFuture: true
  initContainers:
    - {name: modules, command: [modprobe, --all, vxlan]}
    - {name: a, command: [cp, -f, /flannel, /plugins/flannel], volumeMounts: [{name: bin, mountPath: /plugins}]}
    - name: b
      command: [/opt/bin/install-conf]
      args: [/conf/list.json, /etc/cni/net.d/05-pods.conflist]
      volumeMounts: [{name: lists, mountPath: /etc/cni/net.d}, {name: conf, mountPath: /conf/}]
  containers:
    - {name: kube-flannel, image: flannel, volumeMounts: [{name: run, mountPath: /run}]}
  volumes:
    - {name: run, hostPath: {path: /run}}
    - {name: bin, hostPath: {path: /home/kubernetes/bin}}
    - {name: lists, hostPath: {path: /etc/kubernetes/cni}}
    - {name: conf, configMap: {name: settings, items: [{key: cni-conf.json, path: list.json}]}}
`)
	c := &cluster{Options: Options{HealthPort: 9099}}
	twill := c.convert(flannel, "twill", map[string]string{"healthz-port": "0", "healthz-ip": "127.0.0.1"})
	inits := twill.spec().list("initContainers")
	source := flannel.sources(flannel.installation().mounts.list("volumeMounts"), "/conf/list.json")[0]
	for _, pair := range [][2][]string{
		{commandLine(twill.agent()), {agentPath, "--healthz-port=9099"}},
		{commandLine(inits[0]), {"modprobe", "--all", "vxlan"}},
		{commandLine(inits[1]), {"twill", "install", "--cni-bin-dir=/plugins", "--conflist=/conf/list.json", "--cni-conf-dir=/etc/cni/net.d", "--conflist-name=05-pods.conflist"}},
		{{hostPathAt(twill, "/run"), hostPathAt(twill, "/run/flannel"), hostPathAt(twill, "/etc/cni/net.d")}, {"/run", "/run/flannel", "/etc/kubernetes/cni"}},
		{{source.configMap, source.key}, {"settings", "cni-conf.json"}},
		{{string(twill.agent().at("readinessProbe", "httpGet").bytes())}, {`{"host":"127.0.0.1","path":"/readyz","port":9099}`}},
	} {
		if !slices.Equal(pair[0], pair[1]) {
			t.Errorf("got %q, want %q", pair[0], pair[1])
		}
	}
	if twill.spec()["aFieldOfTheFuture"] != true || flannel.runsTwill() || !twill.runsTwill() {
		t.Errorf("from %s to %s", flannel.bytes(), twill.bytes())
	}
}

func TestConversionLeavesCalicoAlone(t *testing.T) {
	canal := parseTemplate(t, `
spec:
  serviceAccountName: canal
  initContainers: [{name: install-cni, image: calico, command: [/opt/cni/bin/install]}]
  containers:
    - {name: calico-node, image: calico}
    - {name: kube-flannel, image: flannel, command: [/opt/bin/flanneld], securityContext: {privileged: true}}
`)
	s := &survey{cluster: &cluster{}, flannel: canal, kubernetes: "v1.34.0"}
	twill := s.convert(canal, "twill", map[string]string{"healthz-port": "8081"})
	untouched := func(t template) []tree {
		return append(t.spec().list("initContainers"), t.spec().list("containers")[0], t.agent().at("securityContext"))
	}
	if diff := cmp.Diff(untouched(canal), untouched(twill)); diff != "" {
		t.Error(diff)
	}
	if policy := twill.agent().find("env", "name", policyVariable).text("value"); policy != "off" {
		t.Errorf("policy is %s beside Calico's", policy)
	}
	if s.canUseAdmissionPolicy() {
		t.Error("the admission policy would hinder Calico, which shares the account")
	}
}

func TestAnUpgradeAddsWhatIsNewAndKeepsWhatWasSet(t *testing.T) {
	old := parseTemplate(t, `
spec:
  containers:
    - name: kube-flannel
      env: [{name: FLANNELD_SYSCTL_DIR, value: /elsewhere}]
      securityContext: {capabilities: {add: [NET_ADMIN]}}
`)
	old.addRequirements()
	agent := old.agent()
	capabilities := agent.at("securityContext", "capabilities")
	if added := capabilities.texts("add"); !slices.Contains(added, "NET_RAW") || slices.Contains(added, "BPF") || hostPathAt(old, stateDir) != stateDir ||
		agent.find("env", "name", "FLANNELD_SYSCTL_DIR").text("value") != "/elsewhere" || agent.find("env", "name", policyVariable) != nil {
		t.Errorf("got %s", old.bytes())
	}
	capabilities["add"] = []string{"NET_ADMIN"}
	if old.addRequirements(); len(capabilities.texts("add")) != 1 {
		t.Errorf("a capability that was taken away came back: %s", capabilities.bytes())
	}
}
