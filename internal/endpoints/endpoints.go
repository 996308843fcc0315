// Package endpoints keeps the one table of the node's pods: each one's port, MAC,
// addresses and Pod. It reads them from the kernel, the CNI plugin's files and the runtime's cache.
package endpoints

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"

	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/subnet"
)

// Read reads the table once, for a command that runs without the agent.
func Read(host *kernel.Host, subnets [2]netip.Prefix) (*model.Endpoints, error) {
	return (&Table{host: host, bridges: PodBridges(host, subnets)}).get()
}

// A Table reads the endpoints when someone asks, and then only those that changed.
// The zero value is ready for use, and it is safe for concurrent use.
type Table struct {
	mu   sync.Mutex
	host *kernel.Host
	// bridges holds the indexes of those on which a port needs no record to count.
	bridges []int
	// ports is nil while all must be read, and dirty holds the links that changed.
	ports   map[int]model.Endpoint
	dirty   map[int]bool
	current *model.Endpoints
	// results holds the runtime's, as they were last read.
	results map[string]result
}

// Update notes what has changed by a pass, and gives the pass access to the table.
func (t *Table) Update(pass *model.Pass) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if pass.Endpoints == nil {
		pass.Endpoints, pass.RereadEndpoints = t.get, t.rereadUnrecorded
	}
	if pass.Host != t.host || pass.Replanned {
		bridges := PodBridges(pass.Host, pass.Node.Subnets)
		if !slices.Equal(bridges, t.bridges) {
			t.ports = nil
		}
		t.host, t.bridges = pass.Host, bridges
	}
	// Past this many, nobody is asking, and the notes must not pile up.
	const maxDirty = 1024
	if pass.Links.All || len(t.dirty) > maxDirty {
		t.ports, t.dirty = nil, nil
	}
	if t.ports == nil {
		return
	}
	for _, index := range pass.Links.Indexes {
		t.dirty[index] = true
	}
	if pass.Tick {
		// Another plugin gives a pod its addresses after the last event on its port.
		for index, endpoint := range t.ports {
			if !endpoint.Recorded && !endpoint.Cached && len(endpoint.Addresses) == 0 {
				t.dirty[index] = true
			}
		}
	}
}

func (t *Table) rereadUnrecorded() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for index, endpoint := range t.ports {
		if !endpoint.Recorded && !endpoint.Cached {
			t.dirty[index] = true
		}
	}
}

func (t *Table) get() (*model.Endpoints, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ports != nil && len(t.dirty) == 0 {
		return t.current, nil
	}
	if err := t.refresh(); err != nil {
		t.ports = nil
		return nil, fmt.Errorf("read the node's pods: %w", err)
	}
	list := slices.SortedFunc(maps.Values(t.ports), func(a, b model.Endpoint) int { return cmp.Compare(a.Port, b.Port) })
	if t.current == nil || !reflect.DeepEqual(list, t.current.List) {
		t.current = &model.Endpoints{List: list}
	}
	return t.current, nil
}

func (t *Table) refresh() error {
	// Links come first: a record is complete before its link has a carrier.
	links, err := t.takeDirtyLinks()
	if err != nil {
		return err
	}
	var files pluginFiles
	for _, link := range links {
		endpoint, found, err := t.identify(link, &files)
		if err != nil {
			return err
		}
		if found {
			t.ports[endpoint.Port] = endpoint
		}
	}
	return nil
}

// takeDirtyLinks drops the changed links from the table, and returns those that still exist.
func (t *Table) takeDirtyLinks() (links []netlink.Link, err error) {
	dirty := t.dirty
	t.dirty = map[int]bool{}
	if t.ports == nil {
		t.ports = map[int]model.Endpoint{}
		return kernel.Dump(netlink.LinkList)
	}
	for index := range dirty {
		delete(t.ports, index)
		switch link, err := netlink.LinkByIndex(index); {
		case err == nil:
			links = append(links, link)
		case !kernel.IsGone(err):
			return nil, err
		}
	}
	return links, nil
}

// PodBridges returns the indexes of the default bridge, and of any link with the pods' gateway.
func PodBridges(host *kernel.Host, subnets [2]netip.Prefix) (indexes []int) {
	for _, link := range host.Interfaces {
		if link.Name == kernel.PodBridge || IsGateway(link, subnets) {
			indexes = append(indexes, link.Index)
		}
	}
	return indexes
}

// IsGateway reports whether a link has the gateway address of one of the node's subnets.
func IsGateway(link kernel.Interface, subnets [2]netip.Prefix) bool {
	return slices.ContainsFunc(link.Addresses, func(address netip.Prefix) bool {
		own := subnets[subnet.FamilyOf(address.Addr())]
		return own.IsValid() && address.Addr() == subnet.Gateway(own).Addr()
	})
}
