//go:build soak

package repair_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
)

var leakyAgent = flag.String("chaos.leaky", "", "path of an agent that was built with testdata/leak.go")

// The soak's measure must tell an agent that leaks from one that doesn't, under the same repairs.
func TestTheSoakFindsAPlantedLeak(t *testing.T) {
	c := &chaos{Cluster: lab.New(t, lab.Options{Families: lab.DualStack}), t: t, random: rand.New(rand.NewPCG(*seed, 0))}
	c.nodes = c.AddNodes(2)
	sound, leaky := c.nodes[0], c.nodes[1]
	leaky.Agent.Path = *leakyAgent
	leaky.Agent.Restart()

	sizes := map[*lab.Node][]size{}
	for round := range soakRounds {
		leaky.Agent.Signal(unix.SIGUSR2)
		leaky.Agent.WaitLog(fmt.Sprintf("leak %d.", round+1))
		for _, n := range c.nodes {
			c.damageKernel(n)
			sizes[n] = append(sizes[n], measure(t, n))
		}
	}
	if grown := growths(sizes[sound]); len(grown) > 0 {
		t.Errorf("an agent with no leak: %q", grown)
	}
	if grown := growths(sizes[leaky]); !strings.Contains(strings.Join(grown, " "), "memory in use") {
		t.Errorf("a leak of 64 KiB a round went unnoticed: %q", grown)
	}
}
