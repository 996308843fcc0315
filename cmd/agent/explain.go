package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"

	"github.com/spf13/cobra"

	"twill/internal/lookup"
	"twill/internal/model"
	"twill/internal/ops/cli"
	"twill/internal/status"
	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/enforcer"
)

// An explanation is the answer of `twill policy explain`. For a Service it is that
// of the first endpoint that is denied, or else of the first.
type explanation struct {
	enforcer.Explanation
	Service   string                 `json:"service,omitempty"`
	Endpoints []enforcer.Explanation `json:"endpoints,omitempty"`
	Fault     string                 `json:"fault,omitempty"`
	Unknown   string                 `json:"unknown,omitempty"`
}

func explainCommand(asJSON *bool) *cobra.Command {
	var query cli.QueryFlags
	command := &cobra.Command{
		Use:   "explain SOURCE DEST [PORT]",
		Short: "Say whether a connection is allowed, and by which policy and rule",
		Long: `Say whether a connection is allowed, and by which policy and rule. The exit
status is 0 only if policies allow it, to every endpoint of a Service. DEST
may also be a domain name, if SOURCE is NAMESPACE/NAME or an address.

` + cli.QueryHelp,
		Example: `  twill policy explain shop/web-0 shop/db 5432
  twill policy explain shop/web-0 192.0.2.53 53/udp`,
		Args: func(command *cobra.Command, args []string) error {
			if query.Plan != nil {
				return nil
			}
			return cobra.RangeArgs(2, 3)(command, args)
		},
		RunE: func(command *cobra.Command, args []string) (err error) {
			var e explanation
			if query.Plan != nil {
				e, err = explainPlan(command.Context(), *query.Plan)
			} else {
				e, err = explainQuery(command.Context(), cli.Query(args, query.Namespace))
			}
			if err != nil {
				return err
			}
			return cmp.Or(cli.Print(command.OutOrStdout(), e, *asJSON, printExplanation), e.err())
		},
	}
	query.Bind(command.Flags())
	return command
}

func explainQuery(ctx context.Context, query lookup.Query) (e explanation, err error) {
	// The lookup refuses capitals and a final dot, which a domain name may have.
	if name, valid := policy.CanonicalName(query.Dest); valid && lookup.MayBeDomain(name) {
		query.Dest = name
	}
	plan, lookupErr := status.LookupEndpoint.Call(ctx, query)
	if lookupErr == nil {
		return explainPlan(ctx, plan)
	}
	// The agent knows domain names and, while the API server is away, the pods that it has seen.
	e.Explanation, err = enforcer.ExplainEndpoint.Call(ctx, policy.Query{Source: query.Source, Destination: query.Dest, Port: cmp.Or(query.Port, "icmp")})
	missing := strings.HasPrefix(lookupErr.Error(), lookup.ErrNoObject.Error())
	if err != nil || missing && !lookup.MayBeDomain(query.Dest) {
		return e, lookupErr
	}
	if !missing {
		e.Unknown = fmt.Sprint("this is from what the agent last saw, because the lookup failed: ", lookupErr)
	}
	return e, nil
}

func explainPlan(ctx context.Context, plan lookup.Plan) (explanation, error) {
	e := explanation{Service: plan.Service, Fault: plan.Fault, Unknown: plan.Unknown}
	node, err := status.Endpoint.Call(ctx, status.Request{Peers: true})
	if err != nil {
		return e, err
	}
	for i, target := range plan.Targets {
		_, sources := node.Sources(plan, target)
		one, err := explainTarget(ctx, plan, sources[0], target)
		if err != nil {
			return e, err
		}
		for _, source := range sources[1:] {
			if other, err := explainTarget(ctx, plan, source, target); err != nil || other.Allowed != one.Allowed {
				return explanation{Service: plan.Service, Unknown: fmt.Sprintf(
					"it depends on whether %s is masqueraded to %s, as is usual; ask from that address to %s", source, sources[0], target)}, err
			}
		}
		if i == 0 || e.Allowed && !one.Allowed {
			e.Explanation = one
		}
		if plan.Service != "" {
			e.Endpoints = append(e.Endpoints, one)
		}
	}
	return e, nil
}

// explainTarget joins the verdict on a packet as it leaves the source with that on it as it arrives.
func explainTarget(ctx context.Context, plan lookup.Plan, arrivesFrom netip.Addr, target lookup.Target) (enforcer.Explanation, error) {
	ask := func(source netip.Addr, dest lookup.Target) (enforcer.Explanation, error) {
		return enforcer.ExplainEndpoint.Call(ctx, policy.Query{Source: source.String(), Destination: dest.Addr.String(), Port: dest.Port.String()})
	}
	leavesFor := target
	if plan.Detours() {
		leavesFor = *plan.Via
	}
	e, err := ask(plan.Source.Addr, leavesFor)
	if err != nil || arrivesFrom == plan.Source.Addr && leavesFor == target {
		return e, err
	}
	arrival, err := ask(arrivesFrom, target)
	if e.Egress.Allowed || !arrival.Ingress.Allowed {
		e.Connection += ", which arrives as " + arrival.Connection
	}
	e.Ingress, e.Allowed = arrival.Ingress, e.Egress.Allowed && arrival.Ingress.Allowed
	return e, err
}

func (e explanation) err() error {
	switch {
	case e.Fault != "":
		return errors.New("the Service leads nowhere")
	case e.Connection == "":
		return errors.New("twill cannot tell whether policy allows the connection")
	case !e.Allowed:
		return errors.New("policy denies the connection")
	}
	return nil
}

func printExplanation(w io.Writer, e explanation) {
	verdicts := e.Endpoints
	if len(verdicts) > 0 {
		fmt.Fprintf(w, "The Service %s leads to its endpoints (%d).\n", e.Service, len(verdicts))
	} else if e.Connection != "" {
		verdicts = append(verdicts, e.Explanation)
	}
	word := map[bool]string{true: "allowed", false: "denied"}
	for _, v := range verdicts {
		fmt.Fprintf(w, "%s: %s\n", word[v.Allowed], v.Connection)
		fmt.Fprintf(w, "  egress\t%s\t%s\n", word[v.Egress.Allowed], v.Egress.Reason)
		fmt.Fprintf(w, "  ingress\t%s\t%s\n", word[v.Ingress.Allowed], v.Ingress.Reason)
	}
	if !e.Allowed && e.Mode == string(model.Audit) {
		fmt.Fprintln(w, "This node only audits: it counts these packets and lets them pass.")
	}
	if e.Fault != "" {
		fmt.Fprintln(w, "fault:", e.Fault)
	}
	if e.Unknown != "" {
		fmt.Fprintln(w, "unknown:", e.Unknown)
	}
}
