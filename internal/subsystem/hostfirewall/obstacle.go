package hostfirewall

import (
	"errors"
	"fmt"
	"strings"

	"twill/internal/linux/nft"
	"twill/internal/linux/verdict"
	"twill/internal/linux/xtables"
	"twill/internal/model"
	"twill/internal/subsystem/firewall"
	"twill/subnet"
)

// An Obstacle is another program's rule that refuses pod or tunnel traffic. No
// rule of twill's can overrule it.
type Obstacle struct {
	Traffic string `json:"traffic"`
	verdict.Refusal
	Cure string `json:"cure"`
}

func (o Obstacle) String() string {
	if o.DependsOn == o.Refusal.String() {
		return fmt.Sprintf("%s may refuse %s; doctor cannot simulate it", o.Refusal, o.Traffic)
	} else if o.DependsOn != "" {
		return fmt.Sprintf("%s may refuse %s; that depends on %s, which doctor cannot simulate", o.Refusal, o.Traffic, o.DependsOn)
	}
	return fmt.Sprintf("%s refuses %s; %s", o.Refusal, o.Traffic, o.Cure)
}

// findObstacles simulates sample packets' way through the host's nftables
// tables and iptables' filter tables. Peer is any other node, or zero if there
// is none. It starts processes, so keep it off the loop.
func findObstacles(conn *nft.Conn, node model.Node, tunnels []model.Tunnel, peer subnet.Lease) ([]Obstacle, error) {
	sim := simulator{conn: conn, readers: map[xtables.Flavor]xtables.Reader{}}
	var obstacles []Obstacle
	var errs error
	for _, s := range append(podSamples(node, tunnels, peer), tunnelSamples(node, tunnels, peer)...) {
		refusals, err := sim.refusals(s.packet)
		errs = errors.Join(errs, err)
		for _, refusal := range refusals {
			cure := "accept " + s.accept + " there"
			if strings.HasSuffix(refusal.Table, " firewalld") {
				cure = "run `firewall-cmd --permanent " + s.firewalld + " && firewall-cmd --reload`"
			}
			obstacles = append(obstacles, Obstacle{s.traffic, refusal, cure})
		}
	}
	return obstacles, errs
}

type simulator struct {
	conn    *nft.Conn
	readers map[xtables.Flavor]xtables.Reader
}

func (sim simulator) refusals(packet verdict.Packet) ([]verdict.Refusal, error) {
	var refusals []verdict.Refusal
	var errs error
	builtin, readByProgram := verdict.BuiltinChain(packet.Point), nft.ID{}
	for _, legacy := range []bool{false, true} {
		flavor := xtables.Flavor{Family: subnet.FamilyOf(packet.Source.Addr()), Legacy: legacy}
		refusal, err := sim.inIptables(flavor, builtin, packet)
		switch {
		case refusal != nil:
			refusals = append(refusals, *refusal)
		case legacy:
			errs = err
		}
		// What iptables-nft cannot list is still an nftables table.
		if !legacy && err == nil {
			readByProgram = flavor.Table("filter")
		}
	}
	native, err := verdict.InNftables(sim.conn, packet, func(table nft.ID, chain string) bool {
		return strings.HasPrefix(table.Name, firewall.Name) || table == readByProgram && chain == builtin
	})
	return append(refusals, native...), errors.Join(errs, err)
}

func (sim simulator) inIptables(flavor xtables.Flavor, builtin string, packet verdict.Packet) (*verdict.Refusal, error) {
	if exists, err := flavor.Has(sim.conn, "filter", builtin); !exists {
		return nil, err
	}
	if sim.readers[flavor] == nil {
		program, err := flavor.Open()
		if err != nil {
			return nil, err
		}
		sim.readers[flavor] = program.Reader("filter")
	}
	return verdict.InIptables(flavor, sim.readers[flavor], packet)
}
