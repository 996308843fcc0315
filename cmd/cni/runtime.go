package main

import (
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"twill/internal/smallfile"
)

// tuneRuntime spares a process that lives for milliseconds what only helps one that lasts.
func tuneRuntime() {
	runtime.MemProfileRate = 0
	growStack(false)
	slowMonitor()
}

// slowMonitor lets the kernel wake the runtime's monitor thread up to 5 ms late. It asks
// for every 20 µs, which takes a tenth of an ADD's CPU time, and no setting changes that.
// It is the first thread that the runtime starts. A failure only costs that time.
func slowMonitor() {
	const dir = "/proc/self/task"
	fd, err := smallfile.Open(unix.AT_FDCWD, dir, unix.O_DIRECTORY)
	if err != nil {
		return
	}
	defer func() { _ = unix.Close(fd) }()
	var entries [512]byte
	size, _ := unix.Getdents(fd, entries[:])
	if _, _, threads := unix.ParseDirent(entries[:max(size, 0)], 2, nil); len(threads) == 2 {
		_ = smallfile.WriteAt(unix.AT_FDCWD, "/proc/"+threads[1]+"/timerslack_ns", []byte("5000000"))
	}
}

// growStack has the runtime enlarge the stack once, while there is nothing on it
// to move. The netlink library keeps 64 KiB there, and each step on the way would
// page in the tables of every function then running.
//
//go:noinline
func growStack(touch bool) {
	if touch {
		var frame [96 << 10]byte
		_, _ = os.Stdin.Read(frame[:])
	}
}
