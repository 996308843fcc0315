package lab

import (
	"os"
	"slices"
	"strings"
)

func (e *Etcd) dataDir() string {
	const flag = "--data-dir="
	return strings.TrimPrefix(e.Args[slices.IndexFunc(e.Args, func(arg string) bool { return strings.HasPrefix(arg, flag) })], flag)
}

// SnapshotEtcd copies etcd's data. Calling restore puts the copy back and
// restarts the API server, so that resource versions go back. Nodes are cut off
// from then until API.Restore.
func (c *Cluster) SnapshotEtcd() (restore func()) {
	c.t.Helper()
	snapshot := tempDir(c.t)
	c.Etcd.Kill()
	must(c.t, os.CopyFS(snapshot, os.DirFS(c.Etcd.dataDir())))
	c.Etcd.Start()
	return func() {
		c.t.Helper()
		c.API.Cut()
		c.API.Kill()
		c.Etcd.Kill()
		must(c.t, os.RemoveAll(c.Etcd.dataDir()))
		must(c.t, os.CopyFS(c.Etcd.dataDir(), os.DirFS(snapshot)))
		c.Etcd.Start()
		c.API.Start()
	}
}
