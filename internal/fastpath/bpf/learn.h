// Learning what the slow path does with a flow. A packet takes a ticket as it
// enters the node. If it comes out again, then routing, NAT and every firewall
// have had their say, and the difference between the two sightings is the lesson.
#pragma once

#include "parse.h"

// How long a lesson holds, and so how long a change can go unnoticed.
#define LESSON_TIME SECOND
// How long to wait for a ticket to come out before issuing another.
#define TICKET_TIME (20 * MILLISECOND)

// The number rides in tc_index, which lasts as long as the packet and, unlike
// the mark, means nothing to routing or to netfilter.
#define TICKET_TAG 0xa000
#define TICKET_SERIAL 0x1fff

enum { AF_INET = 2, AF_INET6 = 10 };

// Returns the number of the packet's ticket, or zero, and leaves it without one.
static __always_inline __u32 take_ticket(struct __sk_buff *skb)
{
	__u32 number = skb->tc_index;

	if ((number & ~TICKET_SERIAL) != TICKET_TAG)
		return 0;
	skb->tc_index = 0;
	return number;
}

static __always_inline struct ticket *find_ticket(__u32 number)
{
	__u32 slot = number % MAX_TICKETS;

	return bpf_map_lookup_elem(&tickets, &slot);
}

// Notes which MAC address is behind a pod's veth.
static __always_inline void note_sender(struct __sk_buff *skb)
{
	__u32 ifindex = skb->ifindex;
	struct pod *pod = bpf_map_lookup_elem(&pods, &ifindex);

	if (pod)
		bpf_skb_load_bytes(skb, ETH_ALEN, pod->mac, ETH_ALEN);
}

// IPsec hands what it has decrypted to the interface's hook again. A lesson from
// such a packet would also hold for its twin in the clear, which IPsec refuses.
static __always_inline bool was_decrypted(struct __sk_buff *skb)
{
	struct bpf_xfrm_state state;

	return !bpf_skb_get_xfrm_state(skb, 0, &state, sizeof(state), 0);
}

static __always_inline void issue_ticket(struct __sk_buff *skb, const struct packet *p, struct flow *flow, __u64 now,
					 const bool from_pod)
{
	if (now < flow->next_ticket || skb->tc_index || (!from_pod && was_decrypted(skb)))
		return;

	__u32 number = TICKET_TAG | (__sync_fetch_and_add(&tickets_issued, 1) & TICKET_SERIAL);
	struct ticket *ticket = find_ticket(number);

	if (!ticket)
		return;
	__sync_lock_test_and_set(&ticket->number, number);
	ticket->issued = now;
	ticket->epoch = epoch;
	ticket->fingerprint = p->fingerprint;
	ticket->key = p->key;
	ticket->arrival = p->envelope;
	ticket->from_pod = from_pod;
	if (from_pod) {
		struct bpf_sock *sk = skb->sk;

		flow->from_socket = sk && (sk->family == AF_INET || sk->family == AF_INET6);
		note_sender(skb);
	}
	flow->next_ticket = now + TICKET_TIME;
	flow->ticket = number;
	skb->tc_index = number;
}

static __always_inline bool lesson_holds(const struct flow *flow, __u64 now)
{
	return now < flow->expires && flow->epoch == epoch;
}

// Returns the pod that a packet is leaving for, if later ones may be sent there.
static __always_inline struct pod *receiving_pod(const struct packet *p, const struct ticket *ticket)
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
	if (ticket->arrival.tunnelled && p->ip.protocol == IPPROTO_TCP) {
		struct flow_key key = reply_key(&p->key.tuple, p->key.ifindex);
		struct flow *reply = bpf_map_lookup_elem(&flows, &key);

		if (!reply || !reply->from_socket)
			return NULL;
	}
	return pod;
}

static __always_inline void record(struct flow *flow, const struct ticket *ticket, __u32 number,
				   const struct departure *departure, __u32 size)
{
	if (lesson_holds(flow, bpf_ktime_get_coarse_ns())) {
		// Other CPUs may be following the lesson, so it can grow or end, but not change.
		if (!same(&flow->arrival, &ticket->arrival) || !same(&flow->departure, departure))
			flow->expires = 0;
		else if (size > flow->max_size && ticket->epoch == flow->epoch)
			flow->max_size = size;
		return;
	}

	__sync_lock_test_and_set(&flow->expires, 0);
	// Another translation means another conntrack entry.
	if (!same(&flow->departure.tuple, &departure->tuple))
		flow->admitted = false;
	flow->arrival = ticket->arrival;
	flow->departure = *departure;
	flow->max_size = size;
	flow->epoch = ticket->epoch;
	// Unless the ticket's slot has gone to another packet meanwhile.
	if (*(volatile __u32 *)&ticket->number == number)
		__sync_lock_test_and_set(&flow->expires, ticket->issued + LESSON_TIME);
}

// Learns from a packet that is leaving the node with a ticket.
static __always_inline void learn(struct __sk_buff *skb, __u32 number, const enum hook hook, const bool v6)
{
	struct ticket *ticket = find_ticket(number);
	struct packet p = {};

	if (!ticket || ticket->number != number || !parse(skb, &p, hook, v6) || p.unusual)
		return;
	// It must be the same packet, bridged or routed once.
	if (p.fingerprint != ticket->fingerprint || p.ip.protocol != ticket->key.tuple.protocol ||
	    ticket->key.tuple.family != v6 || (__u8)(ticket->arrival.ttl - p.ip.ttl) > 1)
		return;

	struct departure departure = {
		.tuple = p.key.tuple,
		.envelope = p.envelope,
		.style = p.style,
		.ifindex = p.key.ifindex,
		.priority = skb->priority,
	};

	if (hook == TO_POD) {
		struct pod *pod = receiving_pod(&p, ticket);

		if (!pod)
			return;
		departure.delivery = pod->delivery;
	} else if (ticket->from_pod) {
		departure.mark = skb->mark;
	} else {
		return;
	}

	struct flow *flow = bpf_map_lookup_elem(&flows, &ticket->key);

	if (!flow || __sync_val_compare_and_swap(&flow->ticket, number, 0) != number)
		return;
	record(flow, ticket, number, &departure, p.size);
	flow->next_ticket = 0;
}
