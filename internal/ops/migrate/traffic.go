package migrate

import (
	"context"
	"errors"
	"fmt"
)

// The agent's hidden commands that this package runs in pods.
const (
	TrafficCommand          = "check-traffic"
	RemoveKubeRouterCommand = "remove-kube-router"
)

// trafficNodes bounds the nodes in the test, whatever the cluster's size.
const trafficNodes = 10

// checkTraffic starts a server's pod on one node, and a client's on each of the others.
func (in *clusterInstall) checkTraffic(ctx context.Context) (err error) {
	all, err := in.cluster.nodes(ctx)
	if err != nil || len(all) == 0 {
		return errors.Join(err, errors.New("no node runs an agent"))
	}
	var clients []string
	for i := 1; i < len(all); i += (len(all)-2)/(trafficNodes-1) + 1 {
		clients = append(clients, all[i])
	}
	if len(all) == 1 {
		clients = all
	}
	object := in.jobPod("twill-server", in.trafficPod(), all[0])
	defer func() { err = errors.Join(err, in.api.remove(context.WithoutCancel(ctx), pathOf(object))) }()
	server, err := in.startPod(ctx, object, func(p pod) bool { return p.Status.Phase == "Running" && len(p.Status.PodIPs) > 0 })
	if err != nil {
		return fmt.Errorf("on %s: %w", all[0], err)
	}
	var addresses []string
	for _, address := range server.Status.PodIPs {
		addresses = append(addresses, address.IP)
	}
	return in.eachNode(ctx, clients, func(node string) (string, error) {
		_, err := in.runOnce(ctx, in.trafficPod(addresses...), node)
		return "a pod here exchanges data with one on " + all[0], err
	})
}

// trafficPod returns the spec of a pod on the pod network, with no privilege.
func (in *clusterInstall) trafficPod(addresses ...string) tree {
	t := in.template()
	secrets := tree{"imagePullSecrets": t.spec().list("imagePullSecrets")}
	secrets.add("imagePullSecrets", "name", in.pullSecrets()...)
	return tree{
		"restartPolicy": "Never", "tolerations": []tree{{"operator": "Exists"}}, "imagePullSecrets": secrets["imagePullSecrets"],
		"serviceAccountName": t.account(), "automountServiceAccountToken": false,
		"containers": []tree{{
			"name": "traffic", "image": in.Image, "imagePullPolicy": "IfNotPresent",
			"command": []string{"twill", TrafficCommand}, "args": addresses, "terminationMessagePolicy": "FallbackToLogsOnError",
			"securityContext": tree{
				"runAsNonRoot": true, "runAsUser": 65534, "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true,
				"capabilities": tree{"drop": []string{"ALL"}}, "seccompProfile": tree{"type": "RuntimeDefault"},
			},
		}},
	}
}
