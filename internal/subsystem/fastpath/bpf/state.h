// What the programs remember, and share with the agent.
#pragma once

#include <linux/bpf.h>
#include <stdbool.h>

#include <bpf/bpf_helpers.h>

// Times are those of CLOCK_MONOTONIC_COARSE, in nanoseconds.
#define MILLISECOND 1000000ULL
#define SECOND (1000 * MILLISECOND)

#define MAX_FLOWS 32768
#define MAX_PODS 4096
#define MAX_WRAPPINGS 2048
#define MAX_PROBES 1024

// Where a packet is seen.
enum hook { FROM_POD, TO_POD, FROM_UNDERLAY, TO_UNDERLAY, FROM_TUNNEL, TO_TUNNEL };

// An IPv4 address fills the first word, and the rest is zero.
union address {
	__u8 bytes[16];
	__be32 words[4];
};

struct tuple {
	union address src, dst;
	union {
		__be16 port[2]; // Source, then destination.
		__be32 ports;
	};
	__u8 protocol;
	__u8 family; // 0 for IPv4 and 1 for IPv6.
	__u16 zero;
};

// A flow is one direction of a connection, as it enters the node. A packet with
// a forged source enters by another interface, and so is not of the flow.
struct flow_key {
	struct tuple tuple;
	__u32 ifindex;
};

struct macs {
	__u8 dst[6], src[6];
} __attribute__((aligned(4)));

// An envelope is all else in a packet's headers that decides its treatment.
struct envelope {
	struct macs macs;
	__u8 ttl, dscp;
	bool tunnelled;
	__u8 zero;
	// The rest is zero unless the packet is tunnelled.
	union address outer_src, outer_dst;
	__be32 vxlan[2];
	struct macs inner_macs;
};

// The outer fields that a sender chooses and a receiver ignores.
struct outer_style {
	__be32 ident;
	__be16 src_port;
	__u8 ttl, dscp;
};

enum delivery {
	// Through the interface's own filters and queue.
	DELIVERY_TRANSMIT,
	// Straight into the pod at the other end of a veth.
	DELIVERY_PEER,
};

// A departure is how a packet left the node.
struct departure {
	struct tuple tuple;
	struct envelope envelope;
	struct outer_style style;
	__u32 ifindex, mark, priority;
	enum delivery delivery;
};

// Until an action expires and while its epoch lasts, a packet that arrives so,
// and is no larger than max_size, departs so.
struct action {
	__u64 expires;
	__u32 epoch, max_size;
	struct envelope arrival;
	struct departure departure;
	__u64 next_probe;
	__u32 probe; // The one that is outstanding, or zero.
};

struct flow {
	struct action action;
	__u64 born, seen;
	__u64 packets, bytes; // On the fast path.
	__u64 next_request;
	__u8 sightings;
	// Set by the agent, once conntrack can do without the flow's packets.
	bool admitted;
	// The packets come from a socket of the pod's, which does not just forward them.
	bool from_socket;
};

// All that decides how a frame goes into the tunnel or comes out of it, but for
// the source port. The frame's own MAC addresses name the peer.
struct wrapping_key {
	struct macs macs;
	__u32 ifindex, mark, priority;
	__u8 ttl, dscp, family, zero;
};

// A wrapping is to the frames for one peer, or from it, what a flow is to a connection's packets.
struct wrapping {
	struct action action;
	// How many frames it has left to the VXLAN device since a time.
	__u64 since;
	__u32 frames;
};

// A probe describes the arrival of a packet that is on the slow path.
struct probe {
	__u64 issued;
	__u32 number, epoch, fingerprint;
	enum hook hook;
	struct flow_key key;
	struct envelope arrival;
	// The rest is set only if it is for a wrapping, and not for a flow.
	bool for_wrapping;
	struct wrapping_key wrapping;
	__u32 hash;
};

struct pod {
	// Set by the agent.
	enum delivery delivery;
	// The source of one of the pod's latest frames.
	__u8 mac[6];
};

struct counters {
	__u64 packets, bytes, wrapped, table_full;
};

// The node's settings in one family.
struct network {
	union address subnet, mask;
	__u32 tunnel_ifindex;
	__be16 tunnel_port; // Zero without VXLAN.
	// The range from which the VXLAN device picks its source ports.
	__u16 first_port, last_port;
	// The VXLAN device has no need to see the frames that go into the tunnel.
	bool may_wrap;
};

struct network networks[2];
// The agent ends every action at once by changing the epoch.
volatile __u32 epoch;
// The agent keeps this ahead of the clock for as long as it manages conntrack.
volatile __u64 open_until;
__u32 probes_issued;

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, MAX_FLOWS);
	__type(key, struct flow_key);
	__type(value, struct flow);
} flows SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, MAX_WRAPPINGS);
	__type(key, struct wrapping_key);
	__type(value, struct wrapping);
} wrappings SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, MAX_PROBES);
	__type(key, __u32);
	__type(value, struct probe);
} probes SEC(".maps");

// By the index of the pod's veth.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, MAX_PODS);
	__type(key, __u32);
	__type(value, struct pod);
} pods SEC(".maps");

// The keys of the flows that the agent should look at.
struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 256 * 1024);
} requests SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct counters);
} totals SEC(".maps");

// A word at a time, since clang would first read all of a struct onto the small stack.
static __always_inline void copy_words(void *to, const void *from, const int size)
{
#pragma unroll
	for (int i = 0; i < size / 4; i++)
		((volatile __u32 *)to)[i] = ((const volatile __u32 *)from)[i];
}

static __always_inline bool same_words(const void *a, const void *b, const int size)
{
	const __u32 *x = a, *y = b;
	__u32 difference = 0;

#pragma unroll
	for (int i = 0; i < size / 4; i++) {
		difference |= x[i] ^ y[i];
		// Or clang makes a branch of each word, and the verifier walks them all.
		barrier_var(difference);
	}
	return !difference;
}

// Compares two structs that have no padding.
#define same(a, b) same_words(a, b, sizeof(*(a)))

static __always_inline bool in_node_subnet(const union address *address, const bool v6)
{
	const struct network *network = &networks[v6];
	__u32 difference = 0;

#pragma unroll
	for (int i = 0; i < (v6 ? 4 : 1); i++)
		difference |= (address->words[i] & network->mask.words[i]) ^ network->subnet.words[i];
	return !difference && network->mask.words[0];
}

static __always_inline struct counters *counters(void)
{
	__u32 only = 0;

	return bpf_map_lookup_elem(&totals, &only);
}

// The replies to packets that depart so belong to this flow.
static __always_inline struct flow_key reply_key(const struct tuple *departed, __u32 ifindex)
{
	return (struct flow_key){
		.tuple.src = departed->dst,
		.tuple.dst = departed->src,
		.tuple.port = {departed->port[1], departed->port[0]},
		.tuple.protocol = departed->protocol,
		.tuple.family = departed->family,
		.ifindex = ifindex,
	};
}
