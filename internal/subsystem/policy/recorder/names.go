package recorder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"time"

	"twill/internal/connections"
	"twill/internal/kubewatch"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/internal/subsystem/policy"
	"twill/subnet"
)

// A PodKind is policy's watch on pods, which the recorder shares.
type PodKind = kubewatch.Kind[policy.Pod]

const (
	// listWait is how long a report waits for pods and Services, before it shows addresses instead.
	listWait = 10 * time.Second
	// nodesLast is how long the nodes' addresses are used before they are read again.
	nodesLast = 30 * time.Second
)

// names knows whose an address is. It watches the API server only until it is closed.
type names struct {
	env subsystem.Env

	node      string
	subnets   [2]netip.Prefix
	networks  subnet.Networks
	nodes     map[netip.Addr]string
	nodesRead time.Time

	changed  chan struct{}
	podWatch *kubewatch.Subscription[policy.Pod]
	// podsByAddress keeps a pod that has ended until another has its address.
	podsByAddress map[netip.Addr]*policy.Pod
	podsErr       error
	// selectors is nil unless they were asked for.
	selectors *selectors
	services  services
}

var errNotListed = errors.New("the API server has not listed them")

func openNames(ctx context.Context, env subsystem.Env, pods *PodKind, withSelectors bool) (*names, error) {
	n := &names{env: env, changed: make(chan struct{}, 1), podsByAddress: map[netip.Addr]*policy.Pod{}}
	if err := n.readNodes(ctx); err != nil {
		return nil, err
	}
	if n.subnets == [2]netip.Prefix{} {
		return nil, errors.New("this node has no subnet yet; `twill status` says why")
	}
	if withSelectors {
		n.selectors = newSelectors()
	}
	if env.Watches != nil {
		wake := func() {
			select {
			case n.changed <- struct{}{}:
			default:
			}
		}
		n.podWatch, n.services.watch = pods.Subscribe(env.Watches, wake), serviceKind.Subscribe(env.Watches, wake)
	}
	return n, nil
}

func (n *names) close() {
	if n.podWatch != nil {
		n.podWatch.Close()
		n.services.watch.Close()
	}
}

// awaitLists returns once each list has come or failed.
func (n *names) awaitLists(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, listWait)
	defer cancel()
	for n.update(ctx); errors.Is(n.podsErr, errNotListed) || errors.Is(n.services.err, errNotListed); n.update(ctx) {
		select {
		case <-ctx.Done():
			return
		case <-n.changed:
		}
	}
}

func listError(listed bool, stale error) error {
	if listed {
		return nil
	}
	return cmp.Or(stale, errNotListed)
}

func (n *names) update(ctx context.Context) {
	if time.Since(n.nodesRead) > nodesLast {
		_ = n.readNodes(ctx) // It fails only if the asker has left.
	}
	if n.podWatch == nil {
		return
	}
	update := n.podWatch.Take()
	n.podsErr = listError(update.Listed, update.Stale)
	for key, pod := range update.Changed {
		if n.selectors != nil {
			n.selectors.setPod(key, pod)
		}
		if pod == nil {
			continue
		}
		for _, addr := range pod.Addresses {
			if other := n.podsByAddress[addr]; other == nil || !pod.Terminating || other.UID == pod.UID {
				n.podsByAddress[addr] = pod
			}
		}
	}
	n.services.update()
}

func (n *names) notes() (notes []string) {
	if n.podsErr != nil {
		notes = append(notes, fmt.Sprint("pods may be shown by address: ", n.podsErr))
	}
	if n.services.err != nil {
		notes = append(notes, fmt.Sprint("Services are shown by address: ", n.services.err))
	}
	return notes
}

func (n *names) readNodes(ctx context.Context) error {
	return n.env.Inspect(ctx, func(pass *model.Pass) {
		n.node, n.subnets, n.networks = pass.Node.Name, pass.Node.Subnets, pass.Node.Networks
		n.nodes, n.nodesRead = map[netip.Addr]string{}, time.Now()
		addSubnet := func(name string, own netip.Prefix) {
			if own.IsValid() {
				n.nodes[own.Addr()], n.nodes[subnet.Gateway(own).Addr()] = name, name
			}
		}
		for key, peer := range pass.Peers {
			endpoint := peer.Lease.Endpoints[key.Family]
			addSubnet(key.Name, endpoint.Subnet)
			for _, addr := range append([]netip.Addr{endpoint.PublicIP}, peer.Lease.Addresses...) {
				n.nodes[addr] = key.Name
			}
		}
		for family, own := range n.subnets {
			addSubnet(n.node, own)
			n.nodes[pass.Node.Underlay[family].Address] = n.node
		}
	})
}

// isPodAddress reports whether an address is in the node's subnets, and not one of the node's own.
func isPodAddress(addr netip.Addr, subnets [2]netip.Prefix) bool {
	own := subnets[subnet.FamilyOf(addr)]
	return own.Contains(addr) && subnet.Gateway(own).Addr().Less(addr)
}

// awaits reports whether an address is likely that of a pod whose status is yet to come.
func (n *names) awaits(addr netip.Addr) bool {
	return n.podWatch != nil && n.networks.Contains(addr) && n.podsByAddress[addr] == nil && n.nodes[addr] == ""
}

// end names an address, unless its pod is known already. With nil names, only that pod counts.
func (n *names) end(addr netip.Addr, pod *policy.Pod) connections.End {
	if n != nil && pod == nil {
		if name := n.nodes[addr]; name != "" {
			return connections.End{Kind: connections.Node, Address: addr, Name: name}
		}
		pod = n.podsByAddress[addr]
	}
	if pod == nil {
		return connections.End{Kind: connections.Address, Address: addr}
	}
	end := connections.End{Kind: connections.Pod, Address: addr, Name: pod.Name, Namespace: pod.Namespace, Workload: workloadOf(pod), Node: pod.Node}
	if n != nil && n.selectors != nil {
		end.Selector, end.Ambiguous = n.selectors.of(pod)
	}
	return end
}

func workloadOf(pod *policy.Pod) string { return cmp.Or(pod.Workload, "Pod/"+pod.Name) }

func (r *record) describe(n *names) connections.Connection {
	c := connections.Connection{
		Source: n.end(r.Source, r.sourcePod), Destination: n.end(r.Destination, r.destinationPod),
		Protocol: cmp.Or(r.Protocol.String(), strconv.Itoa(int(r.Protocol))), Port: r.Port,
		Verdict: r.verdict, Policies: r.policies, Rules: r.rules, Reason: r.reason, Count: r.count, First: r.first, Last: r.last,
	}
	if c.Destination.Kind == connections.Address {
		c.Destination.Name = r.domain
	}
	if n != nil && r.asked.IsValid() {
		c.Service = cmp.Or(n.services.name(r.asked, n.nodes[r.asked.Addr()] != ""), r.asked.String())
	} else if n != nil {
		// Nothing translates the address of a Service that has no endpoints.
		c.Service = n.services.name(netip.AddrPortFrom(r.Destination, r.Port), false)
	}
	return c
}
