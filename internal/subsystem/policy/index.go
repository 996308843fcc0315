package policy

import (
	"iter"
	"slices"
)

// A groupIndex finds the groups that may hold a pod without trying them all. Each
// selector is filed under one label that it requires.
type groupIndex map[indexKey][]indexEntry

type indexKey struct {
	kind keyKind
	// namespace is empty for selectors that span namespaces.
	namespace string
	label     Label
}

type keyKind uint8

const (
	// anyAddress is for groups that are not defined by a pod's labels or ports.
	anyAddress keyKind = iota
	anyPod
	podLabel
	namespaceLabel
	portName
)

// An indexEntry is one of a group's selectors, or the whole group if selector is nil.
type indexEntry struct {
	group    *trackedGroup
	selector *PodSelector
}

// filings yields the ways to file a selector. A pod that matches has a key of each.
func filings(selector *PodSelector) iter.Seq[[]indexKey] {
	return func(yield func([]indexKey) bool) {
		found := false
		for kind, requirements := range [...]Selector{podLabel: selector.Pods, namespaceLabel: selector.Namespaces} {
			for _, requirement := range requirements {
				if requirement.Operator != "In" {
					continue
				}
				keys := make([]indexKey, len(requirement.Values))
				for i, value := range requirement.Values {
					keys[i] = indexKey{keyKind(kind), selector.Namespace, Label{requirement.Key, value}}
				}
				if found = true; !yield(keys) {
					return
				}
			}
		}
		if !found {
			yield([]indexKey{{kind: anyPod, namespace: selector.Namespace}})
		}
	}
}

// wholeKey is where a group without pod selectors is filed.
func wholeKey(group *Group) indexKey {
	if group.isPort() {
		return indexKey{kind: portName, label: Label{Key: group.Port.Name}}
	}
	return indexKey{kind: anyAddress}
}

func (x groupIndex) add(group *trackedGroup) {
	if len(group.pods) == 0 {
		key := wholeKey(group.Group)
		x[key] = append(x[key], indexEntry{group: group})
	}
	for i := range group.pods {
		// Many selectors share a label, such as their app's. The rarest one tells them apart.
		var best []indexKey
		for keys := range filings(&group.pods[i]) {
			if best == nil || x.entries(keys) < x.entries(best) {
				best = keys
			}
		}
		for _, key := range best {
			x[key] = append(x[key], indexEntry{group, &group.pods[i]})
		}
	}
}

func (x groupIndex) entries(keys []indexKey) (count int) {
	for _, key := range keys {
		count += len(x[key])
	}
	return count
}

// removeUnused takes out groups that have no users left.
func (x groupIndex) removeUnused(groups []*trackedGroup) {
	affected := map[indexKey]bool{}
	for _, group := range groups {
		affected[wholeKey(group.Group)] = true
		for i := range group.pods {
			for keys := range filings(&group.pods[i]) {
				for _, key := range keys {
					affected[key] = true
				}
			}
		}
	}
	for key := range affected {
		if x[key] = slices.DeleteFunc(x[key], func(e indexEntry) bool { return e.group.users == 0 }); len(x[key]) == 0 {
			delete(x, key)
		}
	}
}

// candidates visits the entries that may match an address of a pod, which may be nil.
func (x groupIndex) candidates(pod *Pod, namespace *Namespace, visit func([]indexEntry)) {
	visit(x[indexKey{kind: anyAddress}])
	if pod == nil {
		return
	}
	for _, scope := range [...]string{pod.Namespace, ""} {
		visit(x[indexKey{kind: anyPod, namespace: scope}])
		for _, label := range pod.Labels {
			visit(x[indexKey{podLabel, scope, label}])
		}
	}
	if namespace != nil {
		for _, label := range namespace.Labels {
			visit(x[indexKey{kind: namespaceLabel, label: label}])
		}
	}
	for _, port := range pod.Ports {
		visit(x[indexKey{kind: portName, label: Label{Key: port.Name}}])
	}
}
