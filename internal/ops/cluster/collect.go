package cluster

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"twill/internal/finding"
	"twill/internal/ops/bundle"
)

const (
	// detailedNodes bounds the nodes whose tables and logs go into a bundle.
	detailedNodes      = 10
	logLines, logBytes = 2000, 1 << 20
)

// Collect gathers what a bug report needs: every node's status and checks, and
// the details of a few, those with faults first. Doctor runs the checks.
func (c *Client) Collect(ctx context.Context, nodes []Node, doctor Query) bundle.Files {
	files, status := bundle.Files{}, doctor
	status.Args = StatusArgs
	bundle.AddJSON(files, "status.json", Ask[Status](ctx, c, nodes, status))
	reports := Ask[finding.Report](ctx, c, nodes, doctor)
	bundle.AddJSON(files, "doctor.json", reports)

	var faulty, healthy []Node
	for i, report := range reports {
		switch {
		case nodes[i].unavailable != "":
		case report.Answer == nil || report.Answer.Err() != nil:
			faulty = append(faulty, nodes[i])
		default:
			healthy = append(healthy, nodes[i])
		}
	}
	var (
		group sync.WaitGroup
		mu    sync.Mutex
	)
	for _, node := range slices.Concat(faulty, healthy)[:min(len(faulty)+len(healthy), detailedNodes)] {
		group.Go(func() {
			// The log is there even when the agent has crashed.
			log, logErr := c.readLog(ctx, node, doctor.Timeout)
			ctx, cancel := context.WithTimeout(ctx, doctor.Timeout)
			defer cancel()
			var archive, stderr bytes.Buffer
			err := c.Run(ctx, node, []string{"doctor", "--bundle=-", "--peers=0"}, &archive, &stderr)
			mu.Lock()
			defer mu.Unlock()
			files.Add(node.Name+".log", log, logErr)
			if err != nil {
				files.Add(node.Name+".txt", stderr.Bytes(), err)
			} else {
				files.Add(node.Name+".tar.gz", archive.Bytes(), nil)
			}
		})
	}
	group.Wait()
	return files
}

func (c *Client) readLog(ctx context.Context, node Node, timeout time.Duration) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	options := &corev1.PodLogOptions{Container: node.container, TailLines: new(int64(logLines)), LimitBytes: new(int64(logBytes))}
	return c.core.Pods(node.namespace).GetLogs(node.pod, options).DoRaw(ctx)
}
