package migrate

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"path"
	"slices"
	"strconv"

	"twill/subnet/kube"
)

// An installation is what init containers put on the node.
type installation struct {
	// binDir is empty if they install no plugin, and conflist if no conflist.
	binDir, conflist, conflistTarget string
	mounts                           tree
	// others are the init containers that do something else.
	others []tree
}

// installation recognises twill's init container, or Flannel's by what they copy.
func (t template) installation() installation {
	found := installation{mounts: tree{}}
	if installer := t.installer(); installer != nil {
		args := kube.Args(commandLine(installer))
		if found.conflist, found.mounts = args.Value("conflist"), installer; args.Value("skip-plugin") == "" {
			found.binDir = cmp.Or(args.Value("cni-bin-dir"), "/opt/cni/bin")
		}
		return found
	}
	for _, container := range t.spec().list("initContainers") {
		var source, target string
		if line := commandLine(container); len(line) >= 3 && slices.Contains([]string{"cp", "install-conf"}, path.Base(line[0])) {
			source, target = line[len(line)-2], line[len(line)-1]
		}
		switch {
		case path.Base(target) == "flannel":
			found.binDir = path.Dir(target)
		case path.Ext(target) == ".conflist":
			found.conflist, found.conflistTarget = source, target
		default:
			found.others = append(found.others, container)
			continue
		}
		found.mounts.add("volumeMounts", "mountPath", container.list("volumeMounts")...)
	}
	return found
}

func (i installation) args() []string {
	plugin, conflist := []string{"--skip-plugin"}, []string{"--skip-conflist"}
	if i.binDir != "" {
		plugin = []string{"--cni-bin-dir=" + i.binDir}
	}
	if i.conflist != "" {
		conflist = []string{"--conflist=" + i.conflist, "--cni-conf-dir=" + path.Dir(i.conflistTarget), "--conflist-name=" + path.Base(i.conflistTarget)}
	}
	return slices.Concat([]string{"install"}, plugin, conflist)
}

// convert returns Flannel's template with twill in it. All that twill has no
// need to change stays: flags, scheduling, resources and other containers.
func (c *cluster) convert(flannel template, image string, flags map[string]string) template {
	t, model := template{flannel.clone()}, shippedTemplate()
	agent, shippedAgent := t.agent(), model.agent()
	agent["image"], agent["terminationMessagePolicy"] = image, shippedAgent["terminationMessagePolicy"]
	agent["imagePullPolicy"] = shippedAgent["imagePullPolicy"]
	if len(agent.texts("command")) == 0 {
		agent["command"] = []string{agentPath}
	}

	policy := "audit"
	if t.hasContainer(calicoContainer) {
		policy = "off"
	}
	agent.add("env", "name", tree{"name": policyVariable, "value": policy}, tree{"name": filterVariable, "value": "audit"},
		tree{"name": fastPathVariable, "value": "auto"})
	c.addProbes(agent, shippedAgent, flags)

	if security := agent.ensure("securityContext"); security["privileged"] != true {
		maps.Copy(security, shippedAgent.at("securityContext"))
		security["seccompProfile"] = model.spec().at("securityContext", "seccompProfile")
	}
	found := t.installation()
	t.addRequirements()
	if found.binDir != "" || found.conflist != "" {
		installer := model.spec().list("initContainers")[0]
		installer["image"], installer["args"], installer["volumeMounts"] = image, found.args(), found.mounts.list("volumeMounts")
		t.spec()["initContainers"] = append(found.others, installer)
	}
	t.ensure("metadata", "annotations")[imageAnnotation] = image
	t.ensure("metadata", "annotations")["kubectl.kubernetes.io/default-container"] = agent.name()
	return t
}

// addRequirements adds what this release's agent needs of its pod, and changes
// nothing that is there. The modes are the operator's, so they are not among them.
func (t template) addRequirements() {
	model, agent := shippedTemplate(), t.agent()
	for _, variable := range model.agent().list("env") {
		if !slices.Contains([]string{policyVariable, filterVariable, fastPathVariable}, variable.name()) {
			agent.add("env", "name", variable)
		}
	}
	mounts := len(agent.list("volumeMounts"))
	for _, mount := range model.agent().list("volumeMounts") {
		if volume := model.spec().find("volumes", "name", mount.name()); volume.at("hostPath") != nil {
			t.mount(mount, volume)
		}
	}
	// A template that lacked a mount is of an older release. In any other, a missing capability was taken away.
	if capabilities := agent.at("securityContext", "capabilities"); capabilities != nil && len(agent.list("volumeMounts")) > mounts {
		for _, name := range model.agent().at("securityContext", "capabilities").texts("add") {
			if forFastPath := name == "BPF" || name == "PERFMON"; !forFastPath && !slices.Contains(capabilities.texts("add"), name) {
				capabilities["add"] = append(capabilities.texts("add"), name)
			}
		}
	}
}

// mount gives the agent a volume, unless it has something at that path.
func (t template) mount(mount, volume tree) {
	where := mount.text("mountPath")
	if t.agent().find("volumeMounts", "mountPath", where) != nil {
		return
	}
	if known := t.installation().mounts.find("volumeMounts", "mountPath", where); known != nil {
		mount["name"] = known.name() // The node may keep this folder elsewhere.
	} else {
		if t.spec().find("volumes", "name", volume.name()) != nil {
			volume["name"] = "twill-" + volume.name()
		}
		mount["name"] = volume.name()
		t.spec().add("volumes", "name", volume)
	}
	t.agent().add("volumeMounts", "mountPath", mount)
}

// addProbes makes the pod ready only once the node has converged.
func (c *cluster) addProbes(agent, model tree, flags map[string]string) {
	port, _ := strconv.Atoi(flags["healthz-port"])
	if port == 0 {
		port = int(c.HealthPort)
		agent["args"] = append(agent.texts("args"), fmt.Sprint("--healthz-port=", port))
	}
	for _, kind := range []string{"livenessProbe", "readinessProbe"} {
		probe := model.at(kind)
		probe.at("httpGet")["port"] = port
		if host, err := netip.ParseAddr(flags["healthz-ip"]); err == nil && !host.IsUnspecified() {
			probe.at("httpGet")["host"] = host.String()
		}
		agent[kind] = probe
	}
}
