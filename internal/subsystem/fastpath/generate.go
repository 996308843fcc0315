package fastpath

// Debian keeps asm/types.h in a folder for each architecture. Nothing that the
// programs take from it differs between the two.
//go:generate go run github.com/cilium/ebpf/cmd/bpf2go -output-stem programs -type tuple -type request -type request_kind -type young_state bpf bpf/fastpath.c -- -mcpu=v3 -Wall -Werror -fno-strict-aliasing -I/usr/include/x86_64-linux-gnu -I/usr/include/aarch64-linux-gnu

// Line numbers and labels are most of an object, and every agent would parse them.
//go:generate llvm-strip -g -R .BTF.ext -R .rel.BTF.ext -w -N LBB* programs_bpfel.o programs_bpfeb.o
