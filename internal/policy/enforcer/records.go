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
	"twill/internal/cni/attachment"
)

// rewatchPause is how often records are read while they cannot be watched.
const rewatchPause = 500 * time.Millisecond

// watchRecords calls changed whenever the plugin's records may have, until ctx ends.
func watchRecords(ctx context.Context, changed func(trouble error)) {
	for ctx.Err() == nil {
		if err := watchFolder(ctx, attachment.Dir, func() { changed(nil) }); err != nil {
			changed(fmt.Errorf("watch %s: %w; new pods wait up to %s longer, so check fs.inotify.max_user_instances", attachment.Dir, err, rewatchPause))
			backoff.Sleep(ctx, rewatchPause)
		}
	}
}

// watchFolder returns nil when ctx ends, the folder goes, or events were lost.
func watchFolder(ctx context.Context, dir string, changed func()) error {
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
	changed()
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
				changed()
			}
		}
	}
}
