package main

import (
	"bytes"
	"fmt"
	"os"
	"os/signal"
	"syscall"
)

// The soak adds this file to an agent, which then leaks 64 KiB on each SIGUSR2.
func init() {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGUSR2)
	go func() {
		for range signals {
			leaked = append(leaked, bytes.Repeat([]byte{1}, 64<<10))
			fmt.Fprintf(os.Stderr, "leak %d.\n", len(leaked))
		}
	}()
}

var leaked [][]byte
