// Command demo shows twill at work on a cluster made of namespaces. `make demo`
// runs it.
package main

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
)

func main() {
	keep := flag.Bool("keep", false, "keep the cluster running until Ctrl-C")
	flag.Parse()
	lab.Enter()

	// The kernel removes the whole lab when this process ends.
	interrupted := make(chan os.Signal, 1)
	signal.Notify(interrupted, unix.SIGINT, unix.SIGTERM)
	go func() {
		<-interrupted
		finish()
	}()

	d := &demo{t: new(console), kubernetes: onPath("kube-apiserver") && onPath("kube-proxy")}
	if !d.kubernetes {
		fmt.Println("\nThis demo runs on etcd alone. For Kubernetes and a Service too, run `make lab-tools` first: it builds them, in about 15 CPU-minutes.")
	}
	for _, step := range steps {
		if step.needsKubernetes && !d.kubernetes {
			continue
		}
		fmt.Printf("\n== %s\n", step.title)
		start := time.Now()
		step.run(d)
		say("(%.2f s)", time.Since(start).Seconds())
	}
	if *keep {
		d.invite()
		select {}
	}
	d.t.end()
	finish()
}

func onPath(name string) bool {
	_, err := exec.LookPath(name)
	return err == nil
}

func finish() {
	fmt.Println("\nThe cluster is gone, and nothing of it is left on this machine.")
	os.Exit(0)
}

func say(format string, args ...any) { fmt.Printf("   "+format+"\n", args...) }
