// Package nfttest gives a unit test an nftables of its own.
package nfttest

import (
	"testing"

	"twill/internal/lab/sandbox"
	"twill/internal/linux/nft"
)

// Isolate is sandbox.Isolate, with a connection to the namespace's nftables.
func Isolate(t testing.TB) (*sandbox.Namespace, *nft.Conn) {
	t.Helper()
	ns := sandbox.Isolate(t)
	conn, err := nft.Open()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return ns, conn
}
