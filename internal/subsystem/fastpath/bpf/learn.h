// Learning what the slow path does. A packet is a probe as it
// enters the node. If it comes out again, then routing, NAT and every firewall
// have had their say, and the difference between the two sightings is the action.
#pragma once

#include "parse.h"

// How long an action holds, and so how long a change can go unnoticed.
#define ACTION_TIME SECOND
// How long to wait for a probe to come out before issuing another.
#define PROBE_TIME (20 * MILLISECOND)

// One packet in so many starts an entry in a table, so that a few cost none.
#define SAMPLE_RATE 16

// The number rides in tc_index, which lasts as long as the packet and, unlike
// the mark, means nothing to routing or to netfilter.
#define PROBE_TAG 0xa000
#define PROBE_SERIAL 0x1fff

static __always_inline bool is_sampled(void)
{
	return bpf_get_prandom_u32() % SAMPLE_RATE == 0;
}

// Returns the number of the packet's probe, or zero, and leaves it without one.
static __always_inline __u32 take_probe_number(struct __sk_buff *skb)
{
	__u32 number = skb->tc_index;

	if ((number & ~PROBE_SERIAL) != PROBE_TAG)
		return 0;
	skb->tc_index = 0;
	return number;
}

static __always_inline struct probe *find_probe(__u32 number)
{
	__u32 slot = number % MAX_PROBES;

	return bpf_map_lookup_elem(&probes, &slot);
}

// IPsec hands what it has decrypted to the interface's hook again. An action from
// such a packet would also hold for its twin in the clear, which IPsec refuses.
static __always_inline bool was_decrypted(struct __sk_buff *skb)
{
	struct bpf_xfrm_state state;

	return !bpf_skb_get_xfrm_state(skb, 0, &state, sizeof(state), 0);
}

// Returns the packet's probe, if it gets one.
static __always_inline struct probe *start_probe(struct __sk_buff *skb, const struct packet *p, struct action *action,
						   __u64 now, const enum hook hook)
{
	if (now < action->next_probe || skb->tc_index || (hook == FROM_UNDERLAY && was_decrypted(skb)))
		return NULL;

	__u32 number = PROBE_TAG | (__sync_fetch_and_add(&probes_issued, 1) & PROBE_SERIAL);
	struct probe *probe = find_probe(number);

	if (!probe)
		return NULL;
	__sync_lock_test_and_set(&probe->number, number);
	probe->issued = now;
	probe->epoch = epoch;
	probe->fingerprint = p->fingerprint;
	probe->hook = hook;
	probe->for_wrapping = false;
	probe->key = p->key;
	probe->arrival = p->envelope;
	action->next_probe = now + PROBE_TIME;
	action->probe = number;
	skb->tc_index = number;
	return probe;
}

// Reports whether a probe is the one that an action waits for, and ends the wait.
static __always_inline bool end_probe(struct action *action, __u32 number)
{
	return __sync_val_compare_and_swap(&action->probe, number, 0) == number;
}

static __always_inline bool action_holds(const struct action *action, __u64 now)
{
	return now < action->expires && action->epoch == epoch;
}

// No MTU is known here, only the largest packet that has passed them all.
static __always_inline bool action_covers(const struct action *action, const struct packet *p, __u64 now)
{
	return action_holds(action, now) && p->size <= action->max_size;
}

static __always_inline void record(struct action *action, const struct probe *probe, __u32 number,
				   const struct departure *departure, __u32 size)
{
	if (action_holds(action, bpf_ktime_get_coarse_ns())) {
		// Other CPUs may be following the action, so it can grow or end, but not change.
		if (!same(&action->arrival, &probe->arrival) || !same(&action->departure, departure))
			action->expires = 0;
		else if (size > action->max_size && probe->epoch == action->epoch)
			action->max_size = size;
	} else {
		__sync_lock_test_and_set(&action->expires, 0);
		copy_words(&action->arrival, &probe->arrival, sizeof(probe->arrival));
		copy_words(&action->departure, departure, sizeof(*departure));
		action->max_size = size;
		action->epoch = probe->epoch;
		// Unless the probe's slot has gone to another packet meanwhile.
		if (*(volatile __u32 *)&probe->number == number)
			__sync_lock_test_and_set(&action->expires, probe->issued + ACTION_TIME);
	}
	action->next_probe = 0;
}

// Reports whether a packet is the one that was the probe, bridged or routed once.
static __always_inline bool is_probe(const struct packet *p, const struct probe *probe)
{
	return !p->unusual && p->fingerprint == probe->fingerprint && p->ip.protocol == probe->key.tuple.protocol &&
	       p->key.tuple.family == probe->key.tuple.family && (__u8)(probe->arrival.ttl - p->ip.ttl) <= 1;
}
