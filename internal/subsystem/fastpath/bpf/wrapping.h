// Wrappings: doing the VXLAN device's work for packets that are of no flow, such as
// those of short connections. Such a packet meets conntrack and every firewall as
// usual, and only the tunnel's packet around it does not. That one fares alike for
// all the frames of one peer, so one lesson each way serves them all.
#pragma once

#include "learn.h"
#include "repeat.h"

// So many of a peer's frames take the slow path within a second before one takes a
// ticket. So a capture on the device misses nothing of a few trial connections.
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

// Returns the lesson that covers a packet. Without one, the packet may take a ticket.
static __always_inline struct lesson *find_wrapping(struct __sk_buff *skb, const struct packet *p, __u64 now,
						    const enum hook hook)
{
	// A flow's ticket must see what the slow path does, and not what it did a second ago.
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

	struct lesson *lesson = &wrapping->lesson;

	if (lesson_covers(lesson, p, now) && (hook == TO_TUNNEL || same(&p->envelope, &lesson->arrival)))
		return lesson;

	struct ticket *ticket = is_busy(wrapping, now) ? issue_ticket(skb, p, lesson, now, hook) : NULL;

	if (ticket) {
		ticket->for_wrapping = true;
		ticket->wrapping = key;
		ticket->hash = hook == TO_TUNNEL ? bpf_get_hash_recalc(skb) : 0;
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

	struct lesson *lesson = find_wrapping(skb, &p, bpf_ktime_get_coarse_ns(), TO_TUNNEL);

	if (!lesson)
		return TC_ACT_UNSPEC;

	__be16 port = source_port(bpf_get_hash_recalc(skb), v6);

	if (make_room_for_tunnel(skb, &p, v6))
		return TC_ACT_UNSPEC;
	return write_tunnel(skb, &p.ip, &lesson->departure, port, v6) ? TC_ACT_SHOT : send_on(skb, &lesson->departure, 0);
}

// The device queues what it unwraps, and a frame from here would overtake that. So
// this is only for segments whose order does not matter.
static __always_inline int unwrap(struct __sk_buff *skb, const struct packet *p, __u64 now, const bool v6)
{
	// ECN may call for a change to the inner header.
	if (!p->envelope.tunnelled || !p->bare || p->ip.tos & ECN_MASK)
		return TC_ACT_UNSPEC;

	struct lesson *lesson = find_wrapping(skb, p, now, FROM_UNDERLAY);

	return !lesson || strip_tunnel(skb, v6) ? TC_ACT_UNSPEC : send_on(skb, &lesson->departure, BPF_F_INGRESS);
}

// Returns the lesson that a wrapping's ticket teaches, if any, and takes out of
// the departure what differs from frame to frame.
static __always_inline struct lesson *wrapping_lesson(const struct ticket *ticket, __u32 number,
						      struct departure *departure, const enum hook hook, const bool v6)
{
	struct wrapping *wrapping = bpf_map_lookup_elem(&wrappings, &ticket->wrapping);
	bool outbound = ticket->hook == TO_TUNNEL && hook == TO_UNDERLAY && departure->envelope.tunnelled;
	bool inbound = ticket->hook == FROM_UNDERLAY && hook == FROM_TUNNEL;

	if (!wrapping || !(outbound || inbound) || !redeem(&wrapping->lesson, number))
		return NULL;
	if (outbound && departure->style.src_port != source_port(ticket->hash, v6)) {
		picks_last_port = !picks_last_port;
		return NULL;
	}
	departure->tuple = (struct tuple){};
	departure->style.src_port = 0;
	return &wrapping->lesson;
}
