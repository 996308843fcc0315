package bgp

import (
	"context"
	"net/netip"

	"github.com/osrg/gobgp/v4/api"
	"github.com/osrg/gobgp/v4/pkg/server"

	"twill/subnet"
)

const (
	accept = api.RouteAction_ROUTE_ACTION_ACCEPT
	reject = api.RouteAction_ROUTE_ACTION_REJECT
	// lowestPreference is not zero, which GoBGP takes for no action.
	lowestPreference = 1
)

// filter lets in only prefixes that lie in the pod networks and outside the
// node's subnets, and lets out only the node's own. It acts before the best
// path is chosen, so no router's offer can displace the node's announcement.
// What the routers that are down once offered is a last resort.
func filter(ctx context.Context, bgp *server.BgpServer, s setup, down []netip.Addr) error {
	statement := func(name string, conditions *api.Conditions, action api.RouteAction) *api.Statement {
		return &api.Statement{Name: name, Conditions: conditions, Actions: &api.Actions{RouteAction: action}}
	}
	local := &api.Conditions{RouteType: api.Conditions_ROUTE_TYPE_LOCAL}
	in := &api.Policy{Name: "import", Statements: []*api.Statement{statement("originate", local, accept)}}
	out := &api.Policy{Name: "export", Statements: []*api.Statement{statement("announce", local, accept)}}
	request := &api.SetPoliciesRequest{Policies: []*api.Policy{in, out}}

	if len(down) > 0 { // An empty set matches every router.
		set := &api.DefinedSet{DefinedType: api.DefinedType_DEFINED_TYPE_NEIGHBOR, Name: "down"}
		for _, router := range down {
			set.List = append(set.List, subnet.Host(router).String())
		}
		request.DefinedSets = append(request.DefinedSets, set)
		in.Statements = append(in.Statements, &api.Statement{
			Name:       set.Name,
			Conditions: &api.Conditions{NeighborSet: &api.MatchSet{Type: api.MatchSet_TYPE_ANY, Name: set.Name}},
			Actions:    &api.Actions{LocalPref: &api.LocalPrefAction{Value: lowestPreference}},
		})
	}
	within := func(name string, ranges subnet.Networks, action api.RouteAction) {
		set := &api.DefinedSet{DefinedType: api.DefinedType_DEFINED_TYPE_PREFIX, Name: name}
		for _, r := range ranges {
			set.Prefixes = append(set.Prefixes, &api.Prefix{IpPrefix: r.String(), MaskLengthMin: uint32(r.Bits()), MaskLengthMax: uint32(r.Addr().BitLen())})
		}
		request.DefinedSets = append(request.DefinedSets, set)
		in.Statements = append(in.Statements, statement(name, &api.Conditions{PrefixSet: &api.MatchSet{Type: api.MatchSet_TYPE_ANY, Name: name}}, action))
	}
	for _, family := range subnet.Families { // A set holds one family.
		if own := s.subnets[family]; own.IsValid() {
			within("own "+family.String(), subnet.Networks{own}, reject)
		}
		if s.networks.Has(family) {
			within("pods "+family.String(), s.networks.Of(family), accept)
		}
	}
	if err := bgp.SetPolicies(ctx, request); err != nil {
		return err
	}
	for direction, policy := range map[api.PolicyDirection]*api.Policy{
		api.PolicyDirection_POLICY_DIRECTION_IMPORT: in, api.PolicyDirection_POLICY_DIRECTION_EXPORT: out,
	} {
		assignment := &api.PolicyAssignment{Direction: direction, Policies: []*api.Policy{{Name: policy.Name}}, DefaultAction: reject}
		if err := bgp.SetPolicyAssignment(ctx, &api.SetPolicyAssignmentRequest{Assignment: assignment}); err != nil {
			return err
		}
	}
	return nil
}
