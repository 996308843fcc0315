// Package instance tells apart the agents of one host, each of which serves a
// network of its own. The first has the plain names, and any other has its
// number in the names of all that it owns.
//
// A process is one instance. Claim or Select says which, once, before any other
// use of this package; without either, it is the first.
package instance

import (
	"fmt"
	"path/filepath"
)

// Max is the most agents on one host.
const Max = 8

// SharedRunDir holds the first instance's lock, socket and record, and the others' folders.
const SharedRunDir = "/run/flannel/twill"

var number = 1

// Number counts from 1.
func Number() int { return number }

// Name returns this instance's name for a table, chain, comment or alias.
func Name(plain string) string {
	if number == 1 {
		return plain
	}
	return fmt.Sprintf("%s-%d", plain, number)
}

// Dir returns this instance's folder in one that all share.
func Dir(shared string) string { return dirOf(shared, number) }

// RunDir returns the folder of this instance's lock and socket.
func RunDir() string { return Dir(SharedRunDir) }

func dirOf(shared string, n int) string {
	if n == 1 {
		return shared
	}
	return filepath.Join(shared, fmt.Sprint("agent-", n))
}
