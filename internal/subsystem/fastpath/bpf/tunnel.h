// Doing the VXLAN device's work. The packet around a frame fares alike for all the
// frames of one peer, so one action each way serves them all: those of flows, those
// on the slow path, and the node's own.
#pragma once

#include "action.h"
#include "rewrite.h"

// So many of a peer's frames go through the device within a second before one is a
// probe. So a capture on the device misses nothing of a few trial connections.
#define BUSY_FRAMES 32

// The device queues what it unwraps. For so long afterwards, a frame of the same
// flow could overtake that.
#define QUEUE_TIME (MILLISECOND / 10)
#define QUEUE_BITS 8

// Whether the device ever picks the last port of its range depends on the release of Linux.
static enum { LAST_PORT_UNKNOWN, LAST_PORT_UNUSED, LAST_PORT_USED } last_port_use;

// By the hash of a flow's key, on the precise clock.
static __u64 queued_until[1 << QUEUE_BITS];

// Returns the source port that the device gives a frame, as udp_flow_src_port does.
// A flow must keep its port, or it would change its way through the underlay.
static __always_inline __be16 source_port(__u32 hash, bool picks_last_port, const bool v6)
{
	const struct network *network = &networks[v6];
	__u64 ports = network->last_port - network->first_port + picks_last_port;

	return bpf_htons(network->first_port + ((hash ^ hash << 16) * ports >> 32));
}

static __always_inline __u64 outbound_identity(struct __sk_buff *skb, const struct packet *p, const bool v6)
{
	return hash_envelope(&p->envelope) + hash_pair(skb->mark, skb->priority, KEY_TUPLE) + hash_pair(0, v6, KEY_IFINDEX);
}

static __always_inline __u64 inbound_identity(struct __sk_buff *skb, const struct packet *p, const struct outer *outer,
					      const bool v6)
{
	return hash_words(&p->envelope.macs, sizeof(struct macs), KEY_ENVELOPE) +
	       hash_words(outer, __builtin_offsetof(struct outer, ident), KEY_OUTER) + hash_pair(skb->mark, skb->priority, KEY_TUPLE) +
	       hash_pair(skb->ifindex, v6, KEY_IFINDEX);
}

static __always_inline bool find_tunnel_action(struct tunnel_action *action, __u64 identity, __u64 now)
{
	struct wrapping *wrapping = find_slot(&wrappings, identity, WRAPPING_BITS);

	return wrapping && load_action(action, &wrapping->action, identity) && is_fresh(&action->seal, now);
}

// Makes a probe of a frame that is left to the device, if its peer is busy.
static __always_inline void probe_tunnel(struct __sk_buff *skb, const struct packet *p, __u64 identity, const enum purpose purpose)
{
	struct wrapping *wrapping = find_slot(&wrappings, identity, WRAPPING_BITS);

	if (!wrapping)
		return;
	if (p->now > wrapping->since + SECOND) {
		wrapping->since = p->now;
		wrapping->frames = 0;
	}
	if (++wrapping->frames <= BUSY_FRAMES || p->now < wrapping->next_probe)
		return;

	struct probe *probe = start_probe(skb, p, purpose);

	if (probe) {
		wrapping->next_probe = p->now + PROBE_TIME;
		probe->hash = identity;
		probe->frame_hash = purpose == FOR_WRAPPING ? bpf_get_hash_recalc(skb) : 0;
	}
}

// Action must have its outer headers.
static __always_inline void learn_tunnel(struct __sk_buff *skb, const struct probe *probe, struct tunnel_action *action,
					 __u32 max_size)
{
	struct wrapping *wrapping = find_slot(&wrappings, probe->hash, WRAPPING_BITS);

	if (!wrapping || skb->mark & MARK_SLOW_PATH)
		return;
	action->seal.learned = probe->started;
	action->max_size = max_size;
	action->zero = 0;
	action->ifindex = skb->ifindex;
	action->mark = skb->mark;
	action->priority = skb->priority;
	store_action(&wrapping->action, action, probe->hash);
	wrapping->next_probe = 0;
}

// For a packet that the device has wrapped, after parse_ip.
static __always_inline void learn_wrapping(struct __sk_buff *skb, struct packet *p, __u32 tag, const bool v6)
{
	struct tunnel_action action;
	struct probe probe;
	__be16 src_port;

	if (!parse_tunnelled(skb, p, &action.outer, &src_port, v6) || !end_probe(&probe, tag, p) || probe.purpose != FOR_WRAPPING)
		return;

	bool unused = src_port == source_port(probe.frame_hash, false, v6), used = src_port == source_port(probe.frame_hash, true, v6);

	if (used != unused)
		last_port_use = used ? LAST_PORT_USED : LAST_PORT_UNUSED;
	if (used || unused)
		learn_tunnel(skb, &probe, &action, size_to_allow(skb, p->size, SMALL_PACKET, TUNNEL_OVERHEAD(v6)));
}

// For a frame that the device has unwrapped.
static __always_inline void learn_unwrapping(struct __sk_buff *skb, const struct packet *p, __u32 tag)
{
	struct tunnel_action action = {};
	struct probe probe;

	if (end_probe(&probe, tag, p) && probe.purpose == FOR_UNWRAPPING)
		learn_tunnel(skb, &probe, &action, 0);
}

// Returns false if the port depends on what no probe has shown yet.
static __always_inline bool find_source_port(struct __sk_buff *skb, __be16 *port, const bool v6)
{
	__u32 hash = bpf_get_hash_recalc(skb);

	*port = source_port(hash, last_port_use == LAST_PORT_USED, v6);
	return last_port_use != LAST_PORT_UNKNOWN || *port == source_port(hash, true, v6);
}

// Sends a frame to its peer, with the MAC addresses in p. Returns TC_ACT_UNSPEC, with
// the frame untouched, if the device has to.
static __always_inline int wrap(struct __sk_buff *skb, const struct packet *p, const bool at_device, const bool v6)
{
	// A program cannot ask for an outer checksum on each segment of a large packet, which IPv6 needs.
	if (!networks[v6].may_wrap || (v6 && skb->gso_size) || p->unusual || ETH_HLEN + p->ip.length != skb->len ||
	    p->now >= tunnel_until)
		return TC_ACT_UNSPEC;

	__u64 identity = outbound_identity(skb, p, v6);
	struct tunnel_action action;
	__be16 port;

	if (!find_tunnel_action(&action, identity, p->now) || p->size > action.max_size || !find_source_port(skb, &port, v6)) {
		if (at_device)
			probe_tunnel(skb, p, identity, FOR_WRAPPING);
		return TC_ACT_UNSPEC;
	}
	if (make_room_for_tunnel(skb, p, v6))
		return TC_ACT_UNSPEC;
	if (write_tunnel(skb, p, &action.outer, port, v6))
		return TC_ACT_SHOT;
	skb->mark = action.mark;
	skb->priority = action.priority;
	return bpf_redirect(action.ifindex, 0);
}

static __always_inline __u64 *queue_time(const struct packet *p)
{
	return &queued_until[mix(p->hash) >> (64 - QUEUE_BITS)];
}

static __always_inline bool could_overtake(const struct packet *p)
{
	__u64 until = *queue_time(p);

	return until > p->now && until > bpf_ktime_get_ns();
}

static __always_inline int leave_to_device(const struct packet *p)
{
	*queue_time(p) = bpf_ktime_get_ns() + QUEUE_TIME;
	return TC_ACT_UNSPEC;
}

static __always_inline int count_wrapped(int verdict)
{
	struct counters *total = verdict == TC_ACT_REDIRECT ? counters() : NULL;

	if (total)
		total->wrapped++;
	return verdict;
}
