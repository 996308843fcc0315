package migrate

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strings"

	"twill/deploy"
)

const (
	// agentPath is the agent's program in both images.
	agentPath = "/opt/bin/flanneld"
	// imageAnnotation marks the pods of a takeover. Their containers' images
	// would not do, since a webhook may rewrite those.
	imageAnnotation = "twill/image"
	// manifestLabel is in the selector of the manifest's DaemonSet, and of no other.
	manifestLabel = "twill/manifest"

	policyVariable   = "FLANNELD_NETWORK_POLICY"
	filterVariable   = "FLANNELD_TUNNEL_FILTER"
	fastPathVariable = "FLANNELD_FAST_PATH"
	// netpolContainer is Flannel's add-on for NetworkPolicy.
	netpolContainer = "kube-network-policies"
	calicoContainer = "calico-node"
	stateDir        = "/var/lib/twill"
)

// ownVariables are those of the agent's that Flannel lacks.
var ownVariables = []string{policyVariable, filterVariable, fastPathVariable, "FLANNELD_SYSCTL_DIR", "FLANNELD_BPF_DIR"}

// A template is a DaemonSet's pod template, Flannel's or twill's.
type template struct{ tree }

// shipped returns the objects of twill's own manifest.
func shipped() []tree {
	objects, err := deploy.Objects(deploy.Manifest)
	if err != nil {
		panic(err) // It is built in.
	}
	trees := make([]tree, len(objects))
	for i, object := range objects {
		trees[i] = object.Object
	}
	return trees
}

func shippedObject(kind string) tree { return tree{"objects": shipped()}.find("objects", "kind", kind) }

func shippedTemplate() template { return template{shippedObject("DaemonSet").at("spec", "template")} }

func (t template) spec() tree { return t.at("spec") }

func commandLine(container tree) []string {
	return append(container.texts("command"), container.texts("args")...)
}

// agent returns the container that runs the agent, or nil.
func (t template) agent() tree {
	for _, container := range t.spec().list("containers") {
		command := container.texts("command")
		if len(command) > 0 && command[0] == agentPath || len(command) == 0 && container.name() == "kube-flannel" {
			return container
		}
	}
	return nil
}

// runsTwill knows twill by any of the things that only it has, since an operator
// may remove some. An image's name proves nothing.
func (t template) runsTwill() bool {
	agent := t.agent()
	return t.installer() != nil || agent.find("volumeMounts", "mountPath", stateDir) != nil ||
		slices.ContainsFunc(ownVariables, func(name string) bool { return agent.find("env", "name", name) != nil })
}

// installer returns the init container that runs `twill install`, or nil.
func (t template) installer() tree {
	for _, container := range t.spec().list("initContainers") {
		if line := commandLine(container); len(line) > 1 && path.Base(line[0]) == "twill" && line[1] == "install" {
			return container
		}
	}
	return nil
}

func (t template) hasContainer(name string) bool {
	return t.spec().find("containers", "name", name) != nil
}

// flags returns the value of each of the agent's flags.
func (c *cluster) flags(t template) (map[string]string, error) {
	agent, env := t.agent(), map[string]string{}
	maps.Copy(env, c.envFrom)
	for _, variable := range agent.list("env") {
		env[variable.name()] = variable.text("value")
	}
	args := commandLine(agent)
	if len(agent.texts("command")) > 0 {
		args = args[1:]
	}
	return c.ReadFlags(args, env)
}

// withImage returns twill's template with another of its images.
func (t template) withImage(image string) template {
	t = template{t.clone()}
	old := t.agent().text("image")
	installer := t.installer().name()
	for _, container := range append(t.spec().list("initContainers"), t.agent()) {
		if container.text("image") == old || container.name() == installer {
			container["image"] = image
		}
	}
	t.ensure("metadata", "annotations")[imageAnnotation] = image
	return t
}

// A fileSource is a key of a ConfigMap.
type fileSource struct{ configMap, key string }

// sources returns what may be behind a file that a container sees. The last that exists counts.
func (t template) sources(mounts []tree, file string) (found []fileSource) {
	for _, mount := range mounts {
		rest, inside := strings.CutPrefix(file+"/", path.Clean(mount.text("mountPath"))+"/")
		volume := t.spec().find("volumes", "name", mount.name())
		for _, source := range append(volume.at("projected").list("sources"), volume) {
			if configMap, name := source.at("configMap"), path.Join(mount.text("subPath"), rest); inside && configMap != nil {
				found = append(found, fileSource{configMap.name(), cmp.Or(configMap.find("items", "path", name).text("key"), name)})
			}
		}
	}
	return found
}
