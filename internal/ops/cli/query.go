package cli

import (
	"encoding/json"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"twill/internal/lookup"
)

// QueryHelp describes the arguments that name a connection.
const QueryHelp = `SOURCE is a pod, as NAME or NAMESPACE/NAME, or any address. DEST may also be a
Service, by its address or its name; write svc/NAME if a pod has the same one.
PORT is like 80, 53/udp or icmp, or the name of a Service's port. Without it,
a Service's only port is meant, or else icmp.`

// NoneOrQuery checks the arguments of a command that takes [SOURCE DEST [PORT]].
func NoneOrQuery(command *cobra.Command, args []string) error {
	if len(args) == 0 {
		return nil
	}
	return cobra.RangeArgs(2, 3)(command, args)
}

// Query reads SOURCE DEST [PORT].
func Query(args []string, namespace string) lookup.Query {
	return lookup.Query{Source: args[0], Dest: args[1], Port: append(args, "")[2], Namespace: namespace}
}

// QueryFlags are those of a command on a node that takes a query.
type QueryFlags struct {
	Namespace string
	// Plan is set in place of the arguments, when kubectl-twill has looked them up.
	Plan *lookup.Plan
}

// Bind adds the flags.
func (f *QueryFlags) Bind(flags *pflag.FlagSet) {
	flags.StringVarP(&f.Namespace, "namespace", "n", "default", "the `namespace` of a name that has none")
	flags.Func("plan", "", func(text string) error { return json.Unmarshal([]byte(text), &f.Plan) })
	flags.Lookup("plan").Hidden = true
}
