package bench

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"twill/internal/lab"
)

// millisToRoutes times the way from cause to a number of new routes to peers.
// Both agents add a route after its neighbour and its FDB entry.
func millisToRoutes(b *testing.B, node *lab.Node, count int, cause func()) float64 {
	updates, done, arrived := make(chan netlink.RouteUpdate, 1024), make(chan struct{}), make(chan time.Time, 1)
	defer close(done)
	stopOn(b, netlink.RouteSubscribeWithOptions(updates, done, netlink.RouteSubscribeOptions{
		Namespace: new(netns.NsHandle(node.Fd())), ReceiveBufferSize: 64 << 20, ReceiveBufferForceSize: true,
	}))
	go func() {
		seen := map[string]bool{}
		for update := range updates {
			if update.Type != unix.RTM_NEWROUTE || update.Gw == nil || len(seen) == count {
				continue
			}
			if seen[string(update.Gw)] = true; len(seen) == count {
				arrived <- time.Now()
			}
		}
	}()
	began := time.Now()
	cause()
	const patience = 10 * time.Minute
	select {
	case at := <-arrived:
		return at.Sub(began).Seconds() * 1000
	case <-time.After(patience):
		b.Fatalf("%s did not get %d routes in %s", node, count, patience)
		return 0
	}
}

// cpuMillis returns what a process and its finished children have used.
func cpuMillis(b *testing.B, pid int) float64 {
	const processClock = 2
	var own unix.Timespec
	stopOn(b, unix.ClockGettime(int32(^pid<<3|processClock), &own))
	return float64(own.Nano())/1e6 + statMillis(b, pid, childrenUserTime) + statMillis(b, pid, childrenSystemTime)
}

// Fields of /proc/<pid>/stat, counted from the one after the name.
const userTime, childrenUserTime, childrenSystemTime = 11, 13, 14

func statMillis(b *testing.B, pid, field int) float64 {
	const millisPerTick = 10
	ticks, err := strconv.ParseFloat(strings.Fields(procTextAfter(b, pid, "stat", ") "))[field], 64)
	stopOn(b, err)
	return ticks * millisPerTick
}

func cpuMillisDuring(b *testing.B, pid int, load func()) float64 {
	before := cpuMillis(b, pid)
	load()
	return cpuMillis(b, pid) - before
}

func peakMemoryMiB(b *testing.B, pid int) float64 { return statusMiB(b, pid, "VmHWM") }

func statusMiB(b *testing.B, pid int, key string) float64 {
	var kib float64
	_, err := fmt.Sscan(procTextAfter(b, pid, "status", key+":"), &kib)
	stopOn(b, err)
	return kib / 1024
}

func procTextAfter(b *testing.B, pid int, file, mark string) string {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, file))
	stopOn(b, err)
	_, rest, _ := strings.Cut(string(text), mark)
	return rest
}
