package subsystem

import "slices"

// An Agent is what tells one of a host's agents from the others, besides instance.Number.
type Agent struct {
	// Alone says that the host has no other, and Kubernetes that this is its store.
	Alone, Kubernetes bool
}

// A Singleton is a Subsystem that a host has only once, however many agents run on it.
type Singleton interface {
	// BelongsTo reports whether an agent is the one that runs it, and removes it.
	BelongsTo(agent Agent) bool
}

// OwnedBy leaves out the Singletons that are another agent's.
func OwnedBy(all []Subsystem, agent Agent) []Subsystem {
	return slices.DeleteFunc(all, func(s Subsystem) bool {
		singleton, ok := s.(Singleton)
		return ok && !singleton.BelongsTo(agent)
	})
}
