package extension

import (
	"log/slog"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/lab/sandbox"
	"twill/internal/subsystem"
	"twill/subnet"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func TestCommandsCanWriteFilesUnderAReadOnlyRoot(t *testing.T) {
	root := t.TempDir()
	if err := unix.Mount("none", root, "tmpfs", unix.MS_RDONLY, ""); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Unmount(root, unix.MNT_DETACH) })
	t.Chdir(root)
	e := newExtension(subnet.ReadKeys("Backend", []byte(`{"PreStartupCommand": "echo key >file && cat $TMPDIR/file"}`)))
	ran := make(chan struct{}, 2)
	jobs := job.NewRunner(t.Context(), func() { ran <- struct{}{} })
	_, _ = e.Start(subsystem.Env{Paths: subsystem.Paths{StateDir: t.TempDir()}, Journal: journal.New(slog.New(slog.DiscardHandler)), Jobs: jobs})
	if <-ran; e.preJob.Err() != nil || e.data != "key" {
		t.Errorf("the command printed %q: %v", e.data, e.preJob.Err())
	}
}

func TestProgramsAreThePlainFirstWords(t *testing.T) {
	got := Programs(subnet.ReadKeys("Backend", []byte(`{"PreStartupCommand": "wg genkey | tee key", "PostStartupCommand": "A=b ip link",
		"SubnetAddCommand": " /opt/site/add.sh", "SubnetRemoveCommand": "$(reboot) now"}`)))
	if want := []string{"wg", "/opt/site/add.sh"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
