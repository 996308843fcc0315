// The fast path's tc programs: two for each pod's veth, and two for the underlay.
// TC_ACT_UNSPEC hands a packet to the next filter, and then to the slow path.

#include "learn.h"
#include "repeat.h"

// Most connections are short, and should cost neither an entry nor the agent's
// time. One packet in SAMPLE_RATE starts an entry, and its flow must then show
// MIN_SIGHTINGS more, over MIN_AGE at least.
#define SAMPLE_RATE 16
#define MIN_SIGHTINGS 4
#define MIN_AGE (100 * MILLISECOND)
#define MAX_REQUEST_PAUSE (30 * SECOND)

// Conntrack refuses a reset that is 2 GiB beyond the last acknowledgement that
// it saw, so the agent has it forget that one after every 512 MiB.
#define REMINDER_SHIFT 29

#define OPENING_BITS 8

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
	if (bpf_get_prandom_u32() % SAMPLE_RATE || !bpf_map_update_elem(&flows, key, &new_flow, BPF_NOEXIST))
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
	struct flow_key reply = reply_key(&flow->departure.tuple, flow->departure.ifindex);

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

// Lets a frame go that is of no flow. A pod that only receives still sends
// such frames, to answer ARP or NDP.
static __always_inline int pass_stranger(struct __sk_buff *skb, const enum hook hook)
{
	if (hook == FROM_POD)
		note_sender(skb);
	return TC_ACT_UNSPEC;
}

static __always_inline int forward(struct __sk_buff *skb, const enum hook hook, const bool v6)
{
	const bool from_pod = hook == FROM_POD;
	struct packet p = {};

	if (!parse(skb, &p, hook, v6))
		return pass_stranger(skb, hook);

	__u64 now = bpf_ktime_get_coarse_ns();

	if (p.ip.protocol == IPPROTO_TCP && is_young(&p, now))
		return TC_ACT_UNSPEC;

	struct flow *flow = bpf_map_lookup_elem(&flows, &p.key);

	if (p.opens || p.closes) {
		if (flow)
			forget(&p.key, flow);
		return TC_ACT_UNSPEC;
	}
	if (now >= open_until)
		return TC_ACT_UNSPEC;
	if (!flow) {
		sample(&p.key);
		return TC_ACT_UNSPEC;
	}
	if (!flow->born)
		flow->born = now;
	flow->seen = now;

	// A batch of datagrams is cut up at its socket, which the offload flags
	// of a stripped tunnel would mislead.
	if (p.unusual || p.ip.ttl <= 1 || (!from_pod && p.ip.protocol == IPPROTO_UDP && skb->gso_size))
		return TC_ACT_UNSPEC;
	// No MTU is known here, only the largest packet that has passed them all.
	if (!lesson_holds(flow, now) || p.size > flow->max_size || !same(&p.envelope, &flow->arrival)) {
		issue_ticket(skb, &p, flow, now, from_pod);
		return TC_ACT_UNSPEC;
	}
	if (!flow->admitted) {
		request_admission(&p.key, flow, now);
		return TC_ACT_UNSPEC;
	}

	int verdict = repeat(skb, &p, &flow->departure, from_pod, v6);

	if (verdict == TC_ACT_REDIRECT)
		count(&p, flow);
	return verdict;
}

static __always_inline int enter(struct __sk_buff *skb, const enum hook hook)
{
	// A ticket from another network namespace means nothing in this one.
	take_ticket(skb);
	if (skb->protocol == bpf_htons(ETH_P_IP))
		return forward(skb, hook, false);
	if (skb->protocol == bpf_htons(ETH_P_IPV6))
		return forward(skb, hook, true);
	return pass_stranger(skb, hook);
}

static __always_inline int leave(struct __sk_buff *skb, const enum hook hook)
{
	__u32 number = take_ticket(skb);

	if (number && skb->protocol == bpf_htons(ETH_P_IP))
		learn(skb, number, hook, false);
	else if (number && skb->protocol == bpf_htons(ETH_P_IPV6))
		learn(skb, number, hook, true);
	return TC_ACT_UNSPEC;
}

SEC("tc")
int from_pod(struct __sk_buff *skb)
{
	return enter(skb, FROM_POD);
}

SEC("tc")
int to_pod(struct __sk_buff *skb)
{
	return leave(skb, TO_POD);
}

SEC("tc")
int from_underlay(struct __sk_buff *skb)
{
	return enter(skb, FROM_UNDERLAY);
}

SEC("tc")
int to_underlay(struct __sk_buff *skb)
{
	return leave(skb, TO_UNDERLAY);
}
