package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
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
	if plan.SourceChanges && plan.Fault == "" {
		e.Unknown = "policies may see a node's address as the source, and twill cannot tell which; ask again from that address to a pod"
		return e, nil
	}
	for i, target := range plan.Targets {
		one, err := enforcer.ExplainEndpoint.Call(ctx, policy.Query{Source: plan.Source.Addr.String(), Destination: target.Addr.String(), Port: target.Port.String()})
		if err != nil {
			return e, err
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
