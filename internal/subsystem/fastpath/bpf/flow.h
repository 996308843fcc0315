// Flows that last, which the agent admits once conntrack can do without their packets.
#pragma once

#include "action.h"

// A sighting is a word: part of a flow's hash, a count of its packets, and the time of
// the first, in steps of 67 ms. The table is small, and any flow may push out another.
#define SIGHTING_STEP 26
enum { SIGHTING_TIME = 0x3fff, SIGHTING_ONE = 0x4000, SIGHTING_COUNT = 0xc000, SIGHTING_HASH_SHIFT = 16 };
// In steps. A flow is busy if it has a full count after MIN_AGE, and new again after
// MAX_AGE, which is about conntrack's timeout for UDP.
enum { MIN_AGE = 2, MAX_AGE = 512 };

// How often at most the agent is asked to refresh one flow's entry.
#define REFRESH_PAUSE (100 * MILLISECOND)

// Conntrack gives a UDP entry its longer timeout when it sees a packet this long after the first.
#define UDP_STREAM_AGE (2 * SECOND + 20 * MILLISECOND)

// Apart from the other variables, which the agent maps into its memory.
struct sightings {
	__u32 words[1 << SIGHTING_BITS];
};
ARRAY(sightings, struct sightings, 1);

static __u64 next_wake;

enum sighting { SEEN_FIRST, SEEN_AGAIN, SEEN_BUSY };

static __always_inline __u32 *find_sighting(const struct packet *p)
{
	__u32 only = 0;
	struct sightings *table = bpf_map_lookup_elem(&sightings, &only);

	return table ? &table->words[mix(p->hash) >> (64 - SIGHTING_BITS)] : NULL;
}

static __always_inline __u32 sighting_hash(const struct packet *p)
{
	return (__u32)(p->hash >> 24) << SIGHTING_HASH_SHIFT;
}

// An admitted flow's sighting would only keep other flows out.
static __always_inline void clear_sighting(const struct packet *p)
{
	__u32 *word = find_sighting(p);

	if (word && !((*word ^ sighting_hash(p)) >> SIGHTING_HASH_SHIFT))
		*word = 0;
}

static __always_inline enum sighting sight(const struct packet *p)
{
	__u32 *word = find_sighting(p);

	if (!word)
		return SEEN_AGAIN;

	__u32 known = *word;
	__u32 step = p->now >> SIGHTING_STEP, age = (step - known) & SIGHTING_TIME;
	__u32 first = sighting_hash(p) | SIGHTING_ONE | (step & SIGHTING_TIME);

	if ((known ^ first) >> SIGHTING_HASH_SHIFT || age > MAX_AGE) {
		// Only by chance, or flows that take turns would push each other out for ever.
		if (!known || age > MAX_AGE || !(bpf_get_prandom_u32() & ((known & SIGHTING_COUNT) == SIGHTING_ONE ? 1 : 7)))
			*word = first;
		return SEEN_FIRST;
	}
	if ((known & SIGHTING_COUNT) != SIGHTING_COUNT) {
		*word = known + SIGHTING_ONE;
		return SEEN_AGAIN;
	}
	if (age < MIN_AGE)
		return SEEN_AGAIN;
	// The agent may refuse the flow, or miss the request, so it soon asks again.
	*word = first + SIGHTING_ONE;
	return SEEN_BUSY;
}

// The agent reads requests when it renews the lease, so only REQUEST_WAKE wakes it.
static __always_inline void request(enum request_kind kind, const struct flow_key *in, const struct flow_key *out)
{
	struct request *r = bpf_ringbuf_reserve(&requests, sizeof(*r), 0);

	if (!r)
		return;
	r->kind = kind;
	copy(&r->in, in);
	copy(&r->out, out);
	bpf_ringbuf_submit(r, kind == REQUEST_WAKE ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP);
}

// Tells the agent that pods have traffic. It renews the lease only then.
static __always_inline void note_traffic(const struct packet *p)
{
	if (last_packet == p->now)
		return;
	last_packet = p->now;
	if (p->now >= flows_until && p->now >= next_wake) {
		next_wake = p->now + SECOND;
		request(REQUEST_WAKE, &p->key, &p->key);
	}
}

static __always_inline void reply_key(struct flow_key *key, const struct flow *flow)
{
	reverse(&key->tuple, &flow->to);
	key->ifindex = flow->reply_ifindex;
}

static __always_inline struct flow *find_reply(const struct flow *flow)
{
	struct flow_key key;

	reply_key(&key, flow);
	return bpf_map_lookup_elem(&flows, &key);
}

// Forgets both directions, so that conntrack sees all of an opening or a close.
static __always_inline void forget(const struct flow_key *key, const struct flow *flow)
{
	struct flow_key reply;

	reply_key(&reply, flow);
	bpf_map_delete_elem(&flows, key);
	bpf_map_delete_elem(&flows, &reply);
}

// Keeps what the agent needs to tell an idle connection from one whose data goes unanswered.
static __always_inline void note_packet(struct flow *flow, const struct packet *p)
{
	flow->seen = p->now;
	flow->ack = p->ack;
	if (p->data && (!flow->advanced || after(p->end, flow->end))) {
		flow->end = p->end;
		flow->advanced = p->now;
	}
}

static __always_inline bool take_flow(struct flow *flow, const struct packet *p, struct tuple *to, struct action *action,
				      const bool v6)
{
	if (p->flags & (TCP_SYN | TCP_FIN | TCP_RST))
		return false;
	copy(to, &flow->to);
	if (!load_action(action, &flow->action, p->hash + hash_envelope(&p->envelope) + hash_translation(to, v6)) ||
	    p->size > action->max_size)
		return false;
	if (p->ip.protocol == IPPROTO_UDP && action->seal.learned < flow->admitted + UDP_STREAM_AGE &&
	    p->now >= flow->admitted + UDP_STREAM_AGE)
		return false;
	// No event tells of a change in a path's MTU, so large packets go on needing probes.
	return is_fresh(&action->seal, p->now) ||
	       (flow->watched && p->size <= SMALL_PACKET && action->seal.learned >= unchanged_since && action->seal.learned >= valid_since);
}

static __always_inline void count_flow(struct flow *flow, const struct packet *p)
{
	note_packet(flow, p);
	flow->hid_data |= p->data != 0;
	flow->packets++;
	flow->bytes += p->ip.length;
}

// Changes about every PROBE_TIME, and is never zero.
static __always_inline __u8 probe_step(__u64 now)
{
	return now >> 24 | 0x80;
}

// For a packet of an admitted flow that takes the slow path.
static __always_inline void show_flow(struct __sk_buff *skb, struct flow *flow, const struct packet *p)
{
	if (p->flags & (TCP_SYN | TCP_FIN | TCP_RST)) {
		forget(&p->key, flow);
		return;
	}
	if (!flow->seen)
		clear_sighting(p);
	note_packet(flow, p);
	if (p->now >= flows_until)
		return;
	if (p->ip.protocol == IPPROTO_TCP) {
		struct flow *reply = find_reply(flow);

		// Once it has missed data both ways, no packet is within conntrack's window.
		// Until then it may wait for an acknowledgement that it will not see.
		if (!flow->hid_data || !reply || !reply->hid_data) {
			if (p->now >= flow->shown + REFRESH_PAUSE)
				request(REQUEST_REFRESH, &p->key, &p->key);
			flow->shown = p->now;
		}
	}
	if (flow->probing == probe_step(p->now) || !start_probe(skb, p, FOR_FLOW))
		return;
	flow->probing = probe_step(p->now);

	struct bpf_sock *sk = skb->sk;

	flow->from_socket = sk && (sk->family == AF_INET || sk->family == AF_INET6);
}

static __always_inline void learn_flow(const struct probe *probe, const struct packet *p, struct action *action, const bool v6)
{
	struct flow *flow = bpf_map_lookup_elem(&flows, &probe->key);

	if (!flow)
		return;
	// Another translation means another conntrack entry, and another interface another way back.
	if (!same(&flow->to, &p->key.tuple) || flow->reply_ifindex != p->key.ifindex) {
		forget(&probe->key, flow);
		return;
	}
	if (p->ip.protocol == IPPROTO_TCP && is_pod(p->key.ifindex)) {
		struct flow *reply = find_reply(flow);

		action->to_socket = reply && reply->from_socket;
		// That is not known until a reply has come, so look again soon.
		if (reply && !reply->seen)
			action->max_size = 0;
	}
	store_action(&flow->action, action, probe->hash + probe->envelope + hash_translation(&p->key.tuple, v6));
	flow->probing = 0;
}
