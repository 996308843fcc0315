package endpoints

import (
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"twill/internal/model"
	"twill/internal/smallfile"
)

// resultDir is where libcni, and so containerd and CRI-O, keep the result of each ADD.
const resultDir = "/var/lib/cni/results"

// A result is what the runtime was told of an attachment, whatever the pod has done since.
type result struct {
	modified time.Time
	// links names the node's links that the plugins listed: the bridge and the port.
	links     []string
	mac       string
	addresses []netip.Prefix
	pod       model.Pod
}

// readResults returns the runtime's results by file. It parses only those that
// differ from the last ones. A file that cannot be read names no port.
func readResults(last map[string]result) map[string]result {
	entries, _ := os.ReadDir(resultDir)
	results := make(map[string]result, len(entries))
	for _, entry := range entries {
		info, err := entry.Info()
		if err != nil {
			continue
		}
		if known := last[entry.Name()]; known.modified.Equal(info.ModTime()) {
			results[entry.Name()] = known
		} else if r, whole := readResult(filepath.Join(resultDir, entry.Name())); whole {
			r.modified = info.ModTime()
			results[entry.Name()] = r
		}
	}
	return results
}

type resultFile struct {
	IfName  string
	CNIArgs [][2]string
	Result  struct {
		Interfaces []struct{ Name, MAC, Sandbox string }
		IPs        []struct{ Address netip.Prefix }
	}
}

func readResult(path string) (r result, whole bool) {
	file, whole, _ := smallfile.ReadJSON[resultFile](path)
	for _, link := range file.Result.Interfaces {
		if link.Sandbox == "" {
			r.links = append(r.links, link.Name)
		} else if link.Name == file.IfName {
			r.mac = link.MAC
		}
	}
	for _, ip := range file.Result.IPs {
		r.addresses = append(r.addresses, ip.Address)
	}
	fields := map[string]*string{"K8S_POD_NAMESPACE": &r.pod.Namespace, "K8S_POD_NAME": &r.pod.Name, "K8S_POD_UID": &r.pod.UID}
	for _, arg := range file.CNIArgs {
		if field := fields[arg[0]]; field != nil {
			*field = arg[1]
		}
	}
	return r, whole
}
