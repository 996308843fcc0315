// Wrappings: doing the VXLAN device's work for packets that are of no flow, such as
// those of short connections. Such a packet meets conntrack and every firewall as
// usual, and only the tunnel's packet around it does not. That one fares alike for
// all the frames of one peer, so one action each way serves them all.
#pragma once

#include "learn.h"
#include "repeat.h"

// So many of a peer's frames take the slow path within a second before one takes a
// probe. So a capture on the device misses nothing of a few trial connections.
#define BUSY_FRAMES 32

static const struct wrapping new_wrapping;

// Whether the device ever picks the last port of its range depends on the release of Linux.
static bool picks_last_port;

// Returns the source port that the device gives a frame, as udp_flow_src_port does.
// A flow must keep its port, or it would change its way through the underlay.
static __always_inline __be16 source_port(__u32 hash, const bool v6)
{
	const struct network *network = &networks[v6];
	__u64 ports = network->last_port - network->first_port + picks_last_port;

	return bpf_htons(network->first_port + ((hash ^ hash << 16) * ports >> 32));
}

static __always_inline bool is_busy(struct wrapping *wrapping, __u64 now)
{
	if (now > wrapping->since + SECOND) {
		wrapping->since = now;
		wrapping->frames = 0;
	}
	return ++wrapping->frames > BUSY_FRAMES;
}

// Returns the action that covers a packet. Without one, the packet may become a probe.
static __always_inline struct action *find_wrapping(struct __sk_buff *skb, const struct packet *p, __u64 now,
						    const enum hook hook)
{
	// A flow's probe must see what the slow path does, and not what it did a second ago.
	if (skb->tc_index || now >= open_until || p->unusual)
		return NULL;

	struct wrapping_key key = {
		.macs = hook == TO_TUNNEL ? p->envelope.macs : p->envelope.inner_macs,
		.ifindex = p->key.ifindex,
		.mark = skb->mark,
		.priority = skb->priority,
		.ttl = p->envelope.ttl,
		.dscp = p->envelope.dscp,
		.family = p->key.tuple.family,
	};
	struct wrapping *wrapping = bpf_map_lookup_elem(&wrappings, &key);

	if (!wrapping) {
		if (is_sampled())
			bpf_map_update_elem(&wrappings, &key, &new_wrapping, BPF_NOEXIST);
		return NULL;
	}

	struct action *action = &wrapping->action;

	if (action_covers(action, p, now) && (hook == TO_TUNNEL || same(&p->envelope, &action->arrival)))
		return action;

	struct probe *probe = is_busy(wrapping, now) ? start_probe(skb, p, action, now, hook) : NULL;

	if (probe) {
		probe->for_wrapping = true;
		probe->wrapping = key;
		probe->hash = hook == TO_TUNNEL ? bpf_get_hash_recalc(skb) : 0;
	}
	return NULL;
}

static __always_inline int send_on(struct __sk_buff *skb, const struct departure *to, __u64 direction)
{
	struct counters *total = counters();

	if (bpf_skb_store_bytes(skb, 0, &to->envelope.macs, sizeof(struct macs), 0))
		return TC_ACT_SHOT;
	if (total)
		total->wrapped++;
	skb->mark = to->mark;
	skb->priority = to->priority;
	return bpf_redirect(to->ifindex, direction);
}

static __always_inline int wrap(struct __sk_buff *skb, const bool v6)
{
	struct packet p = {};

	if (!can_wrap(skb, v6) || !parse(skb, &p, TO_TUNNEL, v6))
		return TC_ACT_UNSPEC;

	struct action *action = find_wrapping(skb, &p, bpf_ktime_get_coarse_ns(), TO_TUNNEL);

	if (!action)
		return TC_ACT_UNSPEC;

	__be16 port = source_port(bpf_get_hash_recalc(skb), v6);

	if (make_room_for_tunnel(skb, &p, v6))
		return TC_ACT_UNSPEC;
	return write_tunnel(skb, &p.ip, &action->departure, port, v6) ? TC_ACT_SHOT : send_on(skb, &action->departure, 0);
}

// The device queues what it unwraps, and a frame from here would overtake that. So
// this is only for segments whose order does not matter.
static __always_inline int unwrap(struct __sk_buff *skb, const struct packet *p, __u64 now, const bool v6)
{
	// ECN may call for a change to the inner header.
	if (!p->envelope.tunnelled || !p->bare || p->ip.tos & ECN_MASK)
		return TC_ACT_UNSPEC;

	struct action *action = find_wrapping(skb, p, now, FROM_UNDERLAY);

	return !action || strip_tunnel(skb, v6) ? TC_ACT_UNSPEC : send_on(skb, &action->departure, BPF_F_INGRESS);
}

// Returns the action that a wrapping's probe fills in, if any, and takes out of
// the departure what differs from frame to frame.
static __always_inline struct action *wrapping_action(const struct probe *probe, __u32 number,
						      struct departure *departure, const enum hook hook, const bool v6)
{
	struct wrapping *wrapping = bpf_map_lookup_elem(&wrappings, &probe->wrapping);
	bool outbound = probe->hook == TO_TUNNEL && hook == TO_UNDERLAY && departure->envelope.tunnelled;
	bool inbound = probe->hook == FROM_UNDERLAY && hook == FROM_TUNNEL;

	if (!wrapping || !(outbound || inbound) || !end_probe(&wrapping->action, number))
		return NULL;
	if (outbound && departure->style.src_port != source_port(probe->hash, v6)) {
		picks_last_port = !picks_last_port;
		return NULL;
	}
	departure->tuple = (struct tuple){};
	departure->style.src_port = 0;
	return &wrapping->action;
}
