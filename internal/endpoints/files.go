package endpoints

import (
	"path/filepath"
	"slices"
	"strings"

	"twill/internal/cnistate"
	"twill/internal/smallfile"
)

// pluginFiles reads the CNI plugin's files for one refresh. It lists a folder at most once.
type pluginFiles struct {
	records     []string
	resultsRead bool
}

// record returns the record of a port, or zero. A record's name starts with the digest in its port's.
func (f *pluginFiles) record(port string) (record cnistate.Attachment, err error) {
	if !cnistate.IsHostVeth(port) {
		return record, nil
	}
	if f.records == nil {
		if f.records, err = smallfile.List(cnistate.AttachmentDir); err != nil {
			return record, err
		}
	}
	digest := strings.TrimPrefix(port, "veth")
	if i := slices.IndexFunc(f.records, func(path string) bool { return strings.HasPrefix(filepath.Base(path), digest) }); i >= 0 {
		record, _, err = cnistate.ReadAttachment(f.records[i])
	}
	return record, err
}
