// Flows: taking an established connection's packets past the whole slow path.
#pragma once

#include "learn.h"
#include "repeat.h"

// Most connections are short, and should cost neither an entry nor the agent's
// time. A flow with an entry must show MIN_SIGHTINGS more packets, over MIN_AGE at least.
#define MIN_SIGHTINGS 4
#define MIN_AGE (100 * MILLISECOND)
#define MAX_REQUEST_PAUSE (30 * SECOND)

// Conntrack refuses a reset that is 2 GiB beyond the last acknowledgement that
// it saw, so the agent has it forget that one after every 512 MiB.
#define REMINDER_SHIFT 29

#define OPENING_BITS 8

enum { AF_INET = 2, AF_INET6 = 10 };

static const struct flow new_flow;

// The latest SYNs. This is small enough to stay in a CPU's cache, as the table is not.
static struct opening {
	__u64 until;
	__u32 tag;
} openings[1 << OPENING_BITS];

// Reports whether a packet follows a recent SYN, which left its flow without an
// entry. A wrong yes only sends a packet down the slow path.
static __always_inline bool is_young(const struct packet *p, __u64 now)
{
	const __u32 golden_ratio = 0x9e3779b9;
	__u32 tag = p->key.tuple.ports ^ p->key.ifindex;
	struct opening *opening = &openings[tag * golden_ratio >> (32 - OPENING_BITS)];

	if (!p->opens)
		return opening->tag == tag && now < opening->until;
	opening->tag = tag;
	opening->until = now + MIN_AGE;
	return false;
}

static __always_inline void request(struct flow_key *key)
{
	bpf_ringbuf_output(&requests, key, sizeof(*key), 0);
}

static __always_inline void sample(const struct flow_key *key)
{
	if (!is_sampled() || !bpf_map_update_elem(&flows, key, &new_flow, BPF_NOEXIST))
		return;

	struct counters *total = counters();

	if (total && !bpf_map_lookup_elem(&flows, key))
		total->table_full++;
}

// Asks the agent to admit a flow, less often the longer it has refused.
static __always_inline void request_admission(struct flow_key *key, struct flow *flow, __u64 now)
{
	__u64 age = now - flow->born;

	if (flow->sightings < MIN_SIGHTINGS) {
		flow->sightings++;
	} else if (age >= MIN_AGE && now >= flow->next_request) {
		flow->next_request = now + (age < MAX_REQUEST_PAUSE ? age : MAX_REQUEST_PAUSE);
		request(key);
	}
}

// Forgets both directions, so that conntrack sees all of an opening or a close.
static __always_inline void forget(const struct flow_key *key, const struct flow *flow)
{
	struct flow_key reply = reply_key(&flow->action.departure.tuple, flow->action.departure.ifindex);

	bpf_map_delete_elem(&flows, key);
	bpf_map_delete_elem(&flows, &reply);
}

static __always_inline void count(struct packet *p, struct flow *flow)
{
	struct counters *total = counters();
	__u64 before = flow->bytes, after = before + p->ip.length;

	flow->packets++;
	flow->bytes = after;
	if (before >> REMINDER_SHIFT != after >> REMINDER_SHIFT)
		request(&p->key);
	if (total) {
		total->packets++;
		total->bytes += p->ip.length;
	}
}

// Notes which MAC address is behind a pod's veth.
static __always_inline void note_sender(struct __sk_buff *skb)
{
	__u32 ifindex = skb->ifindex;
	struct pod *pod = bpf_map_lookup_elem(&pods, &ifindex);

	if (pod)
		bpf_skb_load_bytes(skb, ETH_ALEN, pod->mac, ETH_ALEN);
}

// Lets a frame go that is of no flow. A pod that only receives still sends
// such frames, to answer ARP or NDP.
static __always_inline int pass_other(struct __sk_buff *skb, const enum hook hook)
{
	if (hook == FROM_POD)
		note_sender(skb);
	return TC_ACT_UNSPEC;
}

// Returns TC_ACT_UNSPEC, with the packet untouched, unless it is of an admitted flow.
static __always_inline int carry(struct __sk_buff *skb, struct packet *p, __u64 now, const enum hook hook, const bool v6)
{
	const bool from_pod = hook == FROM_POD;

	if (p->ip.protocol == IPPROTO_TCP && is_young(p, now))
		return TC_ACT_UNSPEC;

	struct flow *flow = bpf_map_lookup_elem(&flows, &p->key);

	if (p->opens || p->closes) {
		if (flow)
			forget(&p->key, flow);
		return TC_ACT_UNSPEC;
	}
	if (now >= open_until)
		return TC_ACT_UNSPEC;
	if (!flow) {
		sample(&p->key);
		return TC_ACT_UNSPEC;
	}
	if (!flow->born)
		flow->born = now;
	flow->seen = now;

	// A batch of datagrams is cut up at its socket, which the offload flags
	// of a stripped tunnel would mislead.
	if (p->unusual || p->ip.ttl <= 1 || (!from_pod && p->ip.protocol == IPPROTO_UDP && skb->gso_size))
		return TC_ACT_UNSPEC;
	if (!action_covers(&flow->action, p, now) || !same(&p->envelope, &flow->action.arrival)) {
		if (start_probe(skb, p, &flow->action, now, hook) && from_pod) {
			struct bpf_sock *sk = skb->sk;

			flow->from_socket = sk && (sk->family == AF_INET || sk->family == AF_INET6);
			note_sender(skb);
		}
		return TC_ACT_UNSPEC;
	}
	if (!flow->admitted) {
		request_admission(&p->key, flow, now);
		return TC_ACT_UNSPEC;
	}

	int verdict = repeat(skb, p, &flow->action.departure, from_pod, v6);

	if (verdict == TC_ACT_REDIRECT)
		count(p, flow);
	return verdict;
}

// Returns the pod that a packet is leaving for, if later ones may be sent there.
static __always_inline struct pod *receiving_pod(const struct packet *p, const struct probe *probe)
{
	struct pod *pod = bpf_map_lookup_elem(&pods, &p->key.ifindex);

	if (!pod)
		return NULL;

	// A bridge floods a frame for an unknown address to pods that it is not for.
	const __u16 *behind = (void *)pod->mac, *addressed = (void *)p->envelope.macs.dst;

	if (behind[0] != addressed[0] || behind[1] != addressed[1] || behind[2] != addressed[2])
		return NULL;

	// A program cannot clear a packet's tunnel offload flags. A socket ignores
	// them, but they would mislead a NIC if the pod forwarded the packet.
	if (probe->arrival.tunnelled && p->ip.protocol == IPPROTO_TCP) {
		struct flow_key key = reply_key(&p->key.tuple, p->key.ifindex);
		struct flow *reply = bpf_map_lookup_elem(&flows, &key);

		if (!reply || !reply->from_socket)
			return NULL;
	}
	return pod;
}

// Returns the action that a flow's probe fills in, if any, and completes the departure.
static __always_inline struct action *flow_action(const struct packet *p, const struct probe *probe, __u32 number,
						  struct departure *departure, const enum hook hook)
{
	if (hook == TO_POD) {
		struct pod *pod = receiving_pod(p, probe);

		if (!pod)
			return NULL;
		departure->delivery = pod->delivery;
	} else if (probe->hook != FROM_POD) {
		return NULL;
	}

	struct flow *flow = bpf_map_lookup_elem(&flows, &probe->key);

	if (!flow || !end_probe(&flow->action, number))
		return NULL;
	// Another translation means another conntrack entry.
	if (!same(&flow->action.departure.tuple, &departure->tuple))
		flow->admitted = false;
	return &flow->action;
}
