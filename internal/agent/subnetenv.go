package agent

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"twill/backend"
	"twill/internal/atomicfile"
	"twill/internal/journal"
	"twill/internal/smallfile"
	"twill/subnet"
)

// subnetEnvStage keeps subnet.env, from which the plugin attaches pods.
func (a *Agent) subnetEnvStage() stage {
	path := a.options.SubnetFile
	var written []byte
	return polled(func(pass *backend.Pass) error {
		if pass.Unleased {
			// The subnet may be another node's by now, so new pods must wait.
			written = nil
			if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
				return err
			}
			return nil
		}
		if written == nil && a.journal.Has(policySubject) {
			return fmt.Errorf("%w for policy, so that no pod starts unguarded", journal.ErrWaiting)
		}
		env := subnet.Env{Networks: pass.Node.Networks, MTU: pass.Plan.MTU, Masquerade: a.options.Masquerade}
		for _, family := range pass.Node.Families() {
			env.Gateways[family] = subnet.Gateway(pass.Node.Subnets[family])
		}
		content := env.Marshal()
		if found, _ := smallfile.Read(path); !bytes.Equal(found, content) {
			repair := bytes.Equal(written, content)
			if repair && !a.journal.MayRepair("file", path) {
				return journal.ErrBackingOff
			}
			if err := atomicfile.Write(path, content, 0o644); err != nil {
				return fmt.Errorf("%w; make it writable, or point --subnet-file elsewhere", err)
			}
			if repair {
				a.journal.Repaired("file", path, "missing or changed")
			}
		}
		written = content
		return nil
	})
}
