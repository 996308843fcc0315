package guard

//go:generate go run github.com/cilium/ebpf/cmd/bpf2go -output-stem programs bpf bpf/guard.c -- -Wall -Werror -I/usr/include/x86_64-linux-gnu -I/usr/include/aarch64-linux-gnu
