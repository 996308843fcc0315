package cnistate

import (
	"crypto/sha512"
	"encoding/hex"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"twill/internal/atomicfile"
	"twill/internal/smallfile"
)

// AttachmentDir holds one file for each attachment; files come by rename and go by
// unlink. It is under /run because pods end with the boot, as it does.
const AttachmentDir = "/run/flannel/pods"

// formatVersion rises only if a field changes its meaning. Readers pass over
// fields that they don't know.
const formatVersion = 1

const (
	vethPrefix  = "veth"
	vethNameLen = 15
)

// An ID names one interface of one container on one network.
type ID struct {
	Network   string `json:"network"`
	Container string `json:"container"`
	IfName    string `json:"ifName"`
}

// Digest stands for the ID in the names of files and devices, where the
// runtime's own text has no place.
func (id ID) Digest() string {
	sum := sha512.Sum512([]byte(id.Network + "/" + id.Container + "/" + id.IfName))
	return hex.EncodeToString(sum[:16])
}

// HostVeth names the node's end of the attachment's veth pair. DEL can thus
// find it with no state and no namespace.
func (id ID) HostVeth() string { return (vethPrefix + id.Digest())[:vethNameLen] }

// IsHostVeth reports whether HostVeth gave this name. The names that the
// reference plugins give are shorter.
func IsHostVeth(name string) bool {
	return len(name) == vethNameLen && strings.HasPrefix(name, vethPrefix)
}

// Pod is what the runtime said of the pod. It is empty outside Kubernetes.
type Pod struct {
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name,omitempty"`
	UID       string `json:"uid,omitempty"`
}

// An Attachment describes an attachment. It is complete before the pod's interface
// comes up. It outlives a pod that ends without DEL, so trust it only while the
// link at HostIndex exists.
type Attachment struct {
	Version int `json:"version"`
	ID
	Pod    Pod    `json:"pod,omitzero"`
	Netns  string `json:"netns,omitempty"`
	Bridge string `json:"bridge,omitempty"`
	// Routed says that the bridge is the pod's gateway.
	Routed bool `json:"routed,omitempty"`
	// FixedMTU says that the configuration gave the MTU, so it does not follow the agent's.
	FixedMTU bool `json:"fixedMTU,omitempty"`
	// HostIndex is the index of the link that HostVeth names.
	HostIndex int `json:"hostIndex,omitempty"`
	// MAC and Addresses are those of the pod's end.
	MAC       string         `json:"mac,omitempty"`
	Addresses []netip.Prefix `json:"addresses,omitempty"`
}

func (id ID) path() string { return filepath.Join(AttachmentDir, id.Digest()+".json") }

// SaveAttachment writes a record.
func SaveAttachment(record Attachment) error {
	record.Version = formatVersion
	return atomicfile.WriteJSONUnsynced(record.path(), record)
}

// LoadAttachment reads the record of an attachment.
func LoadAttachment(id ID) (record Attachment, found bool, err error) {
	return ReadAttachment(id.path())
}

// ReadAttachment reads a file of AttachmentDir. One that is absent or damaged is not found.
func ReadAttachment(path string) (record Attachment, found bool, err error) {
	return smallfile.ReadJSON[Attachment](path)
}

// RemoveAttachment deletes the record of an attachment, if it has one.
func RemoveAttachment(id ID) error { return atomicfile.Remove(id.path()) }

// Attachments returns the records of the attachments that are complete.
func Attachments() ([]Attachment, error) {
	records, err := AllAttachments()
	return slices.DeleteFunc(records, func(r Attachment) bool { return r.HostIndex == 0 }), err
}

// AllAttachments returns every record, with those whose ADD has not finished.
func AllAttachments() ([]Attachment, error) {
	return smallfile.ReadAllJSON[Attachment](AttachmentDir)
}
