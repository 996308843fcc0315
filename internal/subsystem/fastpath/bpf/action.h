// Cached actions, and the probes that they come from. A probe is a packet that is
// tagged as it enters the node. If it comes out again, then routing, NAT and every
// firewall have had their say, and the difference between the two is the action.
#pragma once

#include "parse.h"
#include "words.h"

// How long an action holds by itself, and so how long a change can go unnoticed.
#define ACTION_TIME SECOND
// How long to wait for a probe to come out before starting another.
#define PROBE_TIME (20 * MILLISECOND)

// The least MTU of IPv6. A packet up to this size needs no probe as large as itself.
#define SMALL_PACKET 1280

// A firewall rule sets this bit of the mark on packets that it must go on seeing.
// Policy has the next two bits, and host ports and kube-proxy the three after those.
#define MARK_SLOW_PATH 0x400

// A tag rides in tc_index, which lasts as long as the packet and, unlike the
// mark, means nothing to routing or to netfilter. Its low bits are an argument.
enum { TAG_PROBE = 0xa000, TAG_OLD_ACK = 0xa800, TAG_RESET = 0xb000, TAG_CATCH_UP = 0xb800, TAG_KIND = 0xf800 };

static __u32 probes_started;

// Returns the packet's tag, or zero, and leaves it without one.
static __always_inline __u32 take_tag(struct __sk_buff *skb)
{
	__u32 tag = skb->tc_index;

	if (tag < TAG_PROBE || (tag & TAG_KIND) > TAG_CATCH_UP)
		return 0;
	skb->tc_index = 0;
	return tag;
}

static __always_inline struct probe *probe_slot(__u32 number)
{
	__u32 index = number % MAX_PROBES;

	return bpf_map_lookup_elem(&probes, &index);
}

// IPsec hands what it has decrypted to the interface's hook again. An action from
// such a packet would also hold for its twin in the clear, which IPsec refuses.
static __always_inline bool was_decrypted(struct __sk_buff *skb)
{
	struct bpf_xfrm_state state;

	return !bpf_skb_get_xfrm_state(skb, 0, &state, sizeof(state), 0);
}

// Returns the packet's probe, if it can be one.
static __always_inline struct probe *start_probe(struct __sk_buff *skb, const struct packet *p, enum purpose purpose)
{
	if (skb->tc_index || p->unusual || was_decrypted(skb))
		return NULL;

	__u32 number = TAG_PROBE | (__sync_fetch_and_add(&probes_started, 1) & ~TAG_KIND & 0xffff);
	struct probe *probe = probe_slot(number);

	if (!probe)
		return NULL;
	__sync_lock_test_and_set(&probe->number, number);
	probe->started = p->now;
	probe->hash = p->hash;
	probe->envelope = hash_envelope(&p->envelope);
	probe->fingerprint = p->fingerprint;
	probe->purpose = purpose;
	probe->ttl = p->ip.ttl;
	copy(&probe->key, &p->key);
	skb->tc_index = number;
	return probe;
}

// Copies out the probe that a packet is, if it has been bridged or routed at most once.
static __always_inline bool end_probe(struct probe *probe, __u32 number, const struct packet *p)
{
	struct probe *slot = probe_slot(number);

	if (!slot || slot->number != number)
		return false;
	copy(probe, slot);
	// The slot may have gone to another packet meanwhile.
	if (__sync_val_compare_and_swap(&slot->number, number, 0) != number)
		return false;
	return !p->unusual && p->fingerprint == probe->fingerprint && p->ip.protocol == probe->key.tuple.protocol &&
	       p->key.tuple.family == probe->key.tuple.family && (__u8)(probe->ttl - p->ip.ttl) <= 1;
}

// Actions are read without a lock, while another CPU may be writing them, and
// while the kernel may be giving their memory to another flow. So a reader takes
// a copy, and checks its digest. That also covers the identity of the packets that
// the action is for, so one comparison rules out a torn action and a wrong one.
static __always_inline __u64 digest(const struct seal *action, const int size, __u64 identity)
{
	return identity + hash_words(&action->learned, size - sizeof(action->digest), KEY_ACTION);
}

#define store_action(to, action, identity)                                                      \
	({                                                                                      \
		(action)->seal.digest = digest(&(action)->seal, sizeof(*(action)), (identity)); \
		copy(to, action);                                                               \
	})

#define load_action(action, from, identity)                                                      \
	({                                                                                       \
		copy(action, from);                                                              \
		(action)->seal.digest == digest(&(action)->seal, sizeof(*(action)), (identity)); \
	})

static __always_inline bool is_fresh(const struct seal *seal, __u64 now)
{
	return now < seal->learned + ACTION_TIME && seal->learned >= valid_since;
}

// No route's MTU is known here. So an action covers packets as large as its probe,
// and those up to a limit that fit the interface which the probe left by.
static __always_inline __u32 size_to_allow(struct __sk_buff *skb, __u32 probed, __u32 limit, __u32 overhead)
{
	__u32 mtu = 0;

	bpf_check_mtu(skb, 0, &mtu, 0, 0);
	if (mtu > limit)
		mtu = limit;
	return mtu > probed + overhead ? mtu - overhead : probed;
}
