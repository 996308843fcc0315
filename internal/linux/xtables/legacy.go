package xtables

import (
	"encoding/binary"
	"errors"
	"iter"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"twill/internal/smallfile"
	"twill/subnet"
)

// More of the kernel's interface, beside that in watch.go.
const (
	infoHookBits, infoEntryCount       = 32, 76
	hookCount                          = 5
	extensionHeader, extensionRevision = 32, 31
	invertedProtocol                   = 0x40
)

// Where an entry has its protocol, and the bits that invert its matches.
var protocolOffsets, inversionOffsets = [2]int{80, 128}, [2]int{83, 132}

// A LegacyTable is the outline of a legacy table. It differs after nearly any change.
type LegacyTable struct {
	Flavor Flavor
	Name   string
	info   [infoSize]byte
}

// An Extension is a match or a target. A target with no name is a verdict or a jump.
type Extension struct {
	Name     string
	Revision uint8
	Data     []byte
}

// An Entry is a rule, a chain's policy or a chain's head, as the kernel holds it.
type Entry struct {
	Offset int
	// Protocol is the one that it matches, or zero.
	Protocol uint8
	// Conditional says that it matches on an address, an interface or the protocol.
	Conditional bool
	Matches     []Extension
	Target      Extension
}

// LegacyTables lists the legacy tables that exist. It starts no process, and creates none.
func LegacyTables() ([]LegacyTable, error) {
	var tables []LegacyTable
	for _, family := range subnet.Families {
		names, err := legacyTableNames(family)
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			t := LegacyTable{Flavor: Flavor{family, true}, Name: name}
			if err := layouts[family].ask(name, getInfo, t.info[:]); err != nil {
				return nil, err
			}
			tables = append(tables, t)
		}
	}
	return tables, nil
}

// legacyTableList names the legacy tables that exist, by family.
var legacyTableList = [2]string{"/proc/thread-self/net/ip_tables_names", "/proc/thread-self/net/ip6_tables_names"}

func legacyTableNames(family subnet.Family) ([]string, error) {
	return parseTableList(smallfile.Read(legacyTableList[family]))
}

func parseTableList(names []byte, err error) ([]string, error) {
	if errors.Is(err, unix.ENOENT) {
		return nil, nil // The module is not loaded.
	}
	return strings.Fields(string(names)), err
}

// ask asks about a table. The buffer carries the question too, which no wrapper
// of getsockopt allows for.
func (l layout) ask(table string, option int, buffer []byte) error {
	socket, err := unix.Socket(l.domain, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	copy(buffer, table)
	size := uint32(len(buffer))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(socket), uintptr(l.level), uintptr(option),
		uintptr(unsafe.Pointer(&buffer[0])), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return errno
	}
	return nil
}

func (t LegacyTable) field(offset int) int { return int(binary.NativeEndian.Uint32(t.info[offset:])) }

// Hooks yields the number of each built-in chain's hook, and the offset of its first entry.
func (t LegacyTable) Hooks() iter.Seq2[int, int] {
	return func(yield func(int, int) bool) {
		for hook := range hookCount {
			if t.field(infoHookBits)>>hook&1 != 0 && !yield(hook, t.field(infoFirstRule+4*hook)) {
				return
			}
		}
	}
}

// HasRules reports whether it has more than its chains' policies.
func (t LegacyTable) HasRules() bool {
	rules := t.field(infoEntryCount) - 1 // One marks the end.
	for range t.Hooks() {
		rules--
	}
	return rules > 0
}

// Entries reads the table. It fails with EAGAIN if the table's size has changed.
func (t LegacyTable) Entries() ([]Entry, error) {
	family, l := t.Flavor.Family, layouts[t.Flavor.Family]
	reply := make([]byte, entriesHeader+t.field(infoTableSize))
	binary.NativeEndian.PutUint32(reply[entriesSize:], uint32(t.field(infoTableSize)))
	if err := l.ask(t.Name, getEntries, reply); err != nil {
		return nil, err
	}
	var entries []Entry
	for table, at := reply[entriesHeader:], 0; at+l.matches <= len(table); {
		next := int(binary.NativeEndian.Uint16(table[at+l.offsets+2:]))
		if next < l.matches+extensionHeader || at+next > len(table) {
			return nil, unix.EBADMSG
		}
		raw := table[at : at+next]
		e := Entry{Offset: at, Conditional: slices.ContainsFunc(raw[:inversionOffsets[family]], func(b byte) bool { return b != 0 })}
		if raw[inversionOffsets[family]]&invertedProtocol == 0 {
			e.Protocol = uint8(binary.NativeEndian.Uint16(raw[protocolOffsets[family]:]))
		}
		if e.Matches = extensions(raw[l.matches:]); len(e.Matches) > 0 {
			e.Target, e.Matches = e.Matches[len(e.Matches)-1], e.Matches[:len(e.Matches)-1]
		}
		entries, at = append(entries, e), at+next
	}
	return entries, nil
}

func extensions(data []byte) (list []Extension) {
	for len(data) >= extensionHeader {
		size := int(binary.NativeEndian.Uint16(data))
		if size < extensionHeader || size > len(data) {
			break
		}
		list = append(list, Extension{unix.ByteSliceToString(data[2:extensionRevision]), data[extensionRevision], data[extensionHeader:size]})
		data = data[size:]
	}
	return list
}
