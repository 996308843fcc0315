package doctor

import (
	"context"
	"os"
	"os/exec"
	"strings"

	"twill/internal/ops/bundle"
)

// listings are programs that show the node's network, and no secret. The image
// has BusyBox's `ip` and no `nft`, so some give only a note.
var listings = map[string]string{
	"kernel": "uname -srvm", "addresses": "ip address", "rules": "ip rule", "neighbours": "ip neigh", "fdb": "bridge fdb",
	"routes-ipv4": "ip -4 route show table all", "routes-ipv6": "ip -6 route show table all", "nftables": "nft list ruleset",
	"iptables-nft": "iptables-nft -S",
}

// Collect gathers what a bug report needs from this node.
func Collect(ctx context.Context, options Options) (bundle.Files, error) {
	n, err := readNode(ctx, options)
	if err != nil {
		return nil, err
	}
	files := bundle.Files{}
	bundle.AddJSON(files, "status.json", n.Status)
	bundle.AddJSON(files, "doctor.json", n.examine(ctx, options))
	for name, path := range map[string]string{"subnet.env": options.SubnetFile, "counters.txt": "/proc/net/dev", "snmp.txt": "/proc/net/snmp"} {
		content, err := os.ReadFile(path)
		files.Add(name, content, err)
	}
	for name, line := range listings {
		words := strings.Fields(line)
		content, err := exec.CommandContext(ctx, words[0], words[1:]...).CombinedOutput()
		files.Add(name+".txt", content, err)
	}
	return files, nil
}
