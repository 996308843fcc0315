package bench

import (
	"testing"
	"time"

	"twill/internal/lab"
)

// BenchmarkOthersRoutes gives the agent's CPU time for each route that another
// program adds, among few of them and among many.
func BenchmarkOthersRoutes(b *testing.B) {
	const added, few, many = 200, "among none", "among 20,000"
	c := lab.New(b, lab.Options{Backend: "host-gw"})
	subject := func(name string, present int) Subject {
		n, next := c.AddNode(), 0
		add := func(count int) {
			n.Sh(`seq %d %d | awk '{print "route add 198.18." int($1/256) "." $1%%256 " dev eth0"}' | ip -batch -`, next, next+count-1)
			next += count
		}
		add(present)
		return Subject{name, func() Sample {
			time.Sleep(time.Second) // The agent finishes with the last ones.
			return Sample{"another's route": 1000 / added * cpuMillisDuring(b, n.Agent.Pid(), func() {
				for range added {
					add(1)
				}
			})}
		}}
	}
	Compare(b, 3, subject(few, 0), subject(many, 20_000)).Report("another's route", "µs of CPU", AtMost(1.5, few).For(many))
}
