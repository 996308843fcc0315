// Learning what the slow path does. A packet takes a ticket as it
// enters the node. If it comes out again, then routing, NAT and every firewall
// have had their say, and the difference between the two sightings is the lesson.
#pragma once

#include "parse.h"

// How long a lesson holds, and so how long a change can go unnoticed.
#define LESSON_TIME SECOND
// How long to wait for a ticket to come out before issuing another.
#define TICKET_TIME (20 * MILLISECOND)

// One packet in so many starts an entry in a table, so that a few cost none.
#define SAMPLE_RATE 16

// The number rides in tc_index, which lasts as long as the packet and, unlike
// the mark, means nothing to routing or to netfilter.
#define TICKET_TAG 0xa000
#define TICKET_SERIAL 0x1fff

static __always_inline bool is_sampled(void)
{
	return bpf_get_prandom_u32() % SAMPLE_RATE == 0;
}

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

// IPsec hands what it has decrypted to the interface's hook again. A lesson from
// such a packet would also hold for its twin in the clear, which IPsec refuses.
static __always_inline bool was_decrypted(struct __sk_buff *skb)
{
	struct bpf_xfrm_state state;

	return !bpf_skb_get_xfrm_state(skb, 0, &state, sizeof(state), 0);
}

// Returns the packet's ticket, if it gets one.
static __always_inline struct ticket *issue_ticket(struct __sk_buff *skb, const struct packet *p, struct lesson *lesson,
						   __u64 now, const enum hook hook)
{
	if (now < lesson->next_ticket || skb->tc_index || (hook == FROM_UNDERLAY && was_decrypted(skb)))
		return NULL;

	__u32 number = TICKET_TAG | (__sync_fetch_and_add(&tickets_issued, 1) & TICKET_SERIAL);
	struct ticket *ticket = find_ticket(number);

	if (!ticket)
		return NULL;
	__sync_lock_test_and_set(&ticket->number, number);
	ticket->issued = now;
	ticket->epoch = epoch;
	ticket->fingerprint = p->fingerprint;
	ticket->hook = hook;
	ticket->for_wrapping = false;
	ticket->key = p->key;
	ticket->arrival = p->envelope;
	lesson->next_ticket = now + TICKET_TIME;
	lesson->ticket = number;
	skb->tc_index = number;
	return ticket;
}

// Reports whether a ticket is the one that a lesson waits for, and ends the wait.
static __always_inline bool redeem(struct lesson *lesson, __u32 number)
{
	return __sync_val_compare_and_swap(&lesson->ticket, number, 0) == number;
}

static __always_inline bool lesson_holds(const struct lesson *lesson, __u64 now)
{
	return now < lesson->expires && lesson->epoch == epoch;
}

// No MTU is known here, only the largest packet that has passed them all.
static __always_inline bool lesson_covers(const struct lesson *lesson, const struct packet *p, __u64 now)
{
	return lesson_holds(lesson, now) && p->size <= lesson->max_size;
}

static __always_inline void record(struct lesson *lesson, const struct ticket *ticket, __u32 number,
				   const struct departure *departure, __u32 size)
{
	if (lesson_holds(lesson, bpf_ktime_get_coarse_ns())) {
		// Other CPUs may be following the lesson, so it can grow or end, but not change.
		if (!same(&lesson->arrival, &ticket->arrival) || !same(&lesson->departure, departure))
			lesson->expires = 0;
		else if (size > lesson->max_size && ticket->epoch == lesson->epoch)
			lesson->max_size = size;
	} else {
		__sync_lock_test_and_set(&lesson->expires, 0);
		copy_words(&lesson->arrival, &ticket->arrival, sizeof(ticket->arrival));
		copy_words(&lesson->departure, departure, sizeof(*departure));
		lesson->max_size = size;
		lesson->epoch = ticket->epoch;
		// Unless the ticket's slot has gone to another packet meanwhile.
		if (*(volatile __u32 *)&ticket->number == number)
			__sync_lock_test_and_set(&lesson->expires, ticket->issued + LESSON_TIME);
	}
	lesson->next_ticket = 0;
}

// Reports whether a packet is the one that took a ticket, bridged or routed once.
static __always_inline bool is_holder(const struct packet *p, const struct ticket *ticket)
{
	return !p->unusual && p->fingerprint == ticket->fingerprint && p->ip.protocol == ticket->key.tuple.protocol &&
	       p->key.tuple.family == ticket->key.tuple.family && (__u8)(ticket->arrival.ttl - p->ip.ttl) <= 1;
}
