package cnistate

import (
	"crypto/sha512"
	"encoding/hex"
	"strings"
)

const ifbAliasPrefix = "twill bandwidth "

// IFBNames returns the names for the device that limits what a pod sends. The first is
// the reference plugin's, so that either can delete it. That is one name for all of a
// container's interfaces on a network, so any other takes the second.
func (id ID) IFBNames() [2]string {
	shared := sha512.Sum512([]byte(id.Network + id.Container))
	return [2]string{"bwp" + hex.EncodeToString(shared[:6]), "bwp" + id.Digest()[:12]}
}

// IFBAlias marks the device as the attachment's. No part of an ID holds a slash.
func (id ID) IFBAlias() string {
	return ifbAliasPrefix + id.Network + "/" + id.Container + "/" + id.IfName
}

// ParseIFBAlias returns the attachment that a link's alias names, if IFBAlias gave it.
func ParseIFBAlias(alias string) (id ID, ours bool) {
	rest, ours := strings.CutPrefix(alias, ifbAliasPrefix)
	parts := strings.Split(rest, "/")
	if !ours || len(parts) != 3 {
		return ID{}, false
	}
	return ID{Network: parts[0], Container: parts[1], IfName: parts[2]}, true
}
