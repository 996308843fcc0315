package enforcer

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/fsnotify/fsnotify"

	"twill/internal/backoff"
	"twill/internal/cnistate"
)

// rewatchPause is how often records are read while they cannot be watched.
const rewatchPause = 500 * time.Millisecond

// watchRecords passes on what the plugin does to its records, until ctx ends.
func watchRecords(ctx context.Context, post func(func(*news))) {
	changed := func(path string) {
		// Without a record to go by, one was removed or anything may have happened.
		switch record, found, _ := cnistate.ReadAttachment(path); {
		case !found:
			post(func(n *news) { n.portsChanged, n.recordTrouble = true, nil })
		case record.HostIndex != 0:
			post(func(n *news) { n.arrivals = append(n.arrivals, record) })
		}
	}
	for ctx.Err() == nil {
		if err := watchFolder(ctx, cnistate.AttachmentDir, changed); err != nil {
			trouble := fmt.Errorf("watch %s: %w; new pods wait up to %s longer, so check fs.inotify.max_user_instances", cnistate.AttachmentDir, err, rewatchPause)
			post(func(n *news) { n.portsChanged, n.recordTrouble = true, trouble })
			backoff.Sleep(ctx, rewatchPause)
		}
	}
}

// watchFolder calls changed with each file that changes, and with no path once it
// has begun. It returns nil when ctx ends, the folder goes, or events were lost.
func watchFolder(ctx context.Context, dir string, changed func(path string)) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return err
	}
	defer watcher.Close()
	if err := watcher.Add(dir); err != nil {
		return err
	}
	changed("")
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-watcher.Errors:
			return nil
		case event := <-watcher.Events:
			if event.Name == dir {
				return nil
			}
			if draft := strings.HasPrefix(filepath.Base(event.Name), "."); !draft {
				changed(event.Name)
			}
		}
	}
}
