// What the programs remember, and share with the agent.
#pragma once

#include <linux/bpf.h>
#include <stdbool.h>

#include <bpf/bpf_helpers.h>

// With a plain "#pragma unroll", clang gives up on a loop before inlining has told it the count.
#define UNROLL _Pragma("clang loop unroll(full)")

// Times are those of CLOCK_MONOTONIC_COARSE, in nanoseconds.
#define MILLISECOND 1000000ULL
#define SECOND (1000 * MILLISECOND)

#define MAX_FLOWS 131072
#define MAX_PODS 4096
#define MAX_PROBES 1024
// These tables are arrays, indexed by so many bits of a hash.
#define YOUNG_BITS 13
#define ANSWER_BITS 11
#define WRAPPING_BITS 12
#define SIGHTING_BITS 17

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
	__u16 zero;
};

// What a VXLAN device puts around a frame, but for the lengths and the ports.
struct outer {
	struct macs macs;
	__be32 vxlan[2];
	union address src, dst;
	// A receiver ignores the rest.
	__be32 ident;
	__u8 ttl, dscp;
	__u16 zero;
};

// Every cached action begins with a seal: see action.h.
struct seal {
	__u64 digest;
	__u64 learned;
};

// An action is how a packet left the node, apart from its addresses and ports.
struct action {
	struct seal seal;
	struct envelope envelope;
	__u32 ifindex, mark, priority;
	__u16 max_size;
	// It goes straight into the pod at the other end of a veth, past any queue.
	bool to_peer;
	// It goes to a socket of the pod's, which does not just forward it.
	bool to_socket;
};

// A tunnel action is how a frame went into the tunnel, or came out of it.
struct tunnel_action {
	struct seal seal;
	struct outer outer;
	__u32 ifindex, mark, priority;
	__u32 max_size, zero;
};

// A flow that the agent has admitted. Only the agent adds one.
struct flow {
	// Set by the agent: the tuple that conntrack gives it, and where its replies enter.
	struct tuple to;
	__u32 reply_ifindex;
	// Set by the agent, if it would hear of the deletion of conntrack's entry.
	bool watched;
	// The packets come from a socket of the pod's.
	bool from_socket;
	// Conntrack has missed some of its TCP data.
	bool hid_data;
	// The probe_step in which a probe started that has not come out, or zero.
	__u8 probing;
	struct action action;
	__u64 admitted, seen;
	__u64 packets, bytes; // On the fast path.
	// The end of its TCP data, when that last moved, and its latest acknowledgement.
	__u32 end, ack;
	__u64 advanced;
	// When conntrack last saw a packet that it may have taken to be within the window.
	__u64 shown;
};

// The kernel adds 56 bytes to an element of a hash table, and rounds up to a power of two.
_Static_assert(56 + (sizeof(struct flow_key) + 7) / 8 * 8 + sizeof(struct flow) <= 256, "a flow would take twice the memory");

enum young_state {
	YOUNG_FREE,
	// UDP: the replies to a first datagram.
	YOUNG_QUERY,
	// TCP.
	YOUNG_HANDSHAKE,
	YOUNG_CLOSED,
	// In these, conntrack may be behind. The slot is kept until the agent has settled that.
	YOUNG_OPEN,
	YOUNG_CATCHING_UP,
	YOUNG_STATE_MASK = 7,
};

// A flow of a connection that has just begun.
struct young {
	// The hash of its key, with its state in the low bits.
	__u64 tag;
	__u64 opened;
	struct tuple to;
	// TCP: how far its data may go unseen. UDP: how many more replies may.
	__u32 limit;
	// UDP: the hash of its key and its translation.
	__u64 digest;
	// The rest is for TCP. Peer is the hash of the other direction's key.
	__u64 peer;
	struct action action;
	// The highest sequence and acknowledgement numbers, and those that conntrack has seen.
	__u32 end, ack, shown_end, shown_ack;
	bool from_client, finished, hid_fin;
	__u8 zero;
	struct flow_key key;
};

// A wrapping is to the frames for one peer, or from it, what a flow is to a connection's packets.
struct wrapping {
	struct tunnel_action action;
	__u64 next_probe;
	// How many frames it has left to the VXLAN device since a time.
	__u64 since;
	__u32 frames;
};

// What a probe is to find out.
enum purpose { FOR_FLOW, FOR_ADMISSION, FOR_SYN_ACK, FOR_HANDSHAKE, FOR_QUERY, FOR_ANSWER, FOR_WRAPPING, FOR_UNWRAPPING };

// A probe describes the arrival of a packet that is on the slow path.
struct probe {
	__u64 started;
	// The hashes of the key and of the envelope, or for a wrapping of all that identifies it.
	__u64 hash, envelope;
	__u32 number, fingerprint;
	// The kernel's hash of a frame that is to be wrapped.
	__u32 frame_hash;
	__u8 purpose, ttl;
	__u16 zero;
	struct flow_key key;
};

enum request_kind { REQUEST_WAKE, REQUEST_ADMISSION, REQUEST_REFRESH };

struct request {
	enum request_kind kind;
	// How the flow enters the node and, for an admission, how it leaves.
	struct flow_key in, out;
};

// Set by the agent.
struct pod {
	__u8 mac[6];
	bool direct;
	__u8 zero;
};

struct counters {
	__u64 packets, bytes, wrapped;
};

// The node's settings in one family.
struct network {
	// The pod network that holds the node's subnet.
	union address prefix, mask;
	__u32 underlay_ifindex, tunnel_ifindex;
	__be16 tunnel_port; // Zero without VXLAN.
	// The range from which the VXLAN device picks its source ports.
	__u16 first_port, last_port;
	// The VXLAN device has no need to see the frames that go into the tunnel.
	bool may_wrap;
};

struct network networks[2];

// The lease, which the agent renews: until when the programs may carry flows,
// also those of young connections, and do the tunnel's work.
volatile __u64 flows_until, young_until, tunnel_until;
// No action from before this time counts.
volatile __u64 valid_since;
// The agent has seen no change to the node since this time.
volatile __u64 unchanged_since;
// Conntrack needs nothing more for the young connections that opened before this time.
volatile __u64 settled_before;
// When the programs last saw a pod's packet, and last took on a young connection.
volatile __u64 last_packet, last_opened;
// The host's rules treat UDP answers alike for all of a client's ports above this one.
volatile __u16 last_named_port;

// The families that the node has. The verifier skips the code of the other, which halves the time to load.
const volatile bool families[2];

// The key of every hash, chosen by the agent.
const volatile __u32 secret[64];

#define ARRAY(name, element, size)                \
	struct {                                  \
		__uint(type, BPF_MAP_TYPE_ARRAY); \
		__uint(max_entries, size);        \
		__type(key, __u32);               \
		__type(value, element);           \
	} name SEC(".maps")

ARRAY(youngs, struct young, 1 << YOUNG_BITS);
// How the answers from one UDP port to one client leave the node.
ARRAY(answers, struct action, 1 << ANSWER_BITS);
ARRAY(wrappings, struct wrapping, 1 << WRAPPING_BITS);
ARRAY(probes, struct probe, MAX_PROBES);

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, MAX_FLOWS);
	__type(key, struct flow_key);
	__type(value, struct flow);
} flows SEC(".maps");

// By the index of the pod's veth.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, MAX_PODS);
	__type(key, __u32);
	__type(value, struct pod);
} pods SEC(".maps");

// Its size bounds the work that pods can give the agent between two renewals.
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

// Only for bpf2go, which finds a type through its uses.
const struct request *const request_type __attribute__((unused));
const enum young_state *const young_state_type __attribute__((unused));

static __always_inline struct counters *counters(void)
{
	__u32 only = 0;

	return bpf_map_lookup_elem(&totals, &only);
}

// One pair of programs serves every interface, which leaves the verifier a third of the code.
static __always_inline bool is_underlay(__u32 ifindex)
{
	return ifindex == networks[0].underlay_ifindex || ifindex == networks[1].underlay_ifindex;
}

static __always_inline bool is_pod(__u32 ifindex)
{
	return !is_underlay(ifindex) && ifindex != networks[0].tunnel_ifindex && ifindex != networks[1].tunnel_ifindex;
}

static __always_inline bool in_pod_network(const union address *address, const bool v6)
{
	const struct network *network = &networks[v6];
	__u32 difference = 0;

	UNROLL
	for (int i = 0; i < (v6 ? 4 : 1); i++)
		difference |= (address->words[i] & network->mask.words[i]) ^ network->prefix.words[i];
	return !difference && network->mask.words[0];
}
