package main

import (
	"fmt"
	"os"
	"slices"
)

// console is the demo's lab.T.
type console struct {
	cleanups []func()
	failed   bool
}

func (c *console) Helper()          {}
func (c *console) Cleanup(f func()) { c.cleanups = append(c.cleanups, f) }
func (c *console) Failed() bool     { return c.failed }

func (c *console) Logf(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }

func (c *console) Errorf(format string, args ...any) {
	c.failed = true
	c.Logf("demo: "+format, args...)
}

func (c *console) Fatalf(format string, args ...any) {
	c.Errorf(format, args...)
	c.end()
}

// end stops the lab, which prints its logs after a failure, and then exits.
// It returns if nothing failed.
func (c *console) end() {
	cleanups := c.cleanups
	c.cleanups = nil
	for _, f := range slices.Backward(cleanups) {
		f()
	}
	if c.failed {
		os.Exit(1)
	}
}
