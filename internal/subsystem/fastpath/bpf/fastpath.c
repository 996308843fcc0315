// The fast path's tc programs: two each for a pod's veth, the underlay and the VXLAN device.
// TC_ACT_UNSPEC hands a packet to the next filter, and then to the slow path.

#include "flow.h"
#include "wrapping.h"

static __always_inline int forward(struct __sk_buff *skb, const enum hook hook, const bool v6)
{
	struct packet p = {};

	if (!parse(skb, &p, hook, v6))
		return pass_other(skb, hook);

	__u64 now = bpf_ktime_get_coarse_ns();
	int verdict = carry(skb, &p, now, hook, v6);

	return verdict == TC_ACT_UNSPEC && hook == FROM_UNDERLAY ? unwrap(skb, &p, now, v6) : verdict;
}

static __always_inline int enter(struct __sk_buff *skb, const enum hook hook)
{
	// A probe from another network namespace means nothing in this one.
	take_probe_number(skb);
	if (skb->protocol == bpf_htons(ETH_P_IP))
		return forward(skb, hook, false);
	if (skb->protocol == bpf_htons(ETH_P_IPV6))
		return forward(skb, hook, true);
	return pass_other(skb, hook);
}

// Learns from a packet that is leaving the node with a probe.
static __always_inline void learn(struct __sk_buff *skb, __u32 number, const enum hook hook, const bool v6)
{
	struct probe *probe = find_probe(number);
	struct packet p = {};

	if (!probe || probe->number != number || !parse(skb, &p, hook, v6) || !is_probe(&p, probe))
		return;

	struct departure departure = {
		.tuple = p.key.tuple,
		.envelope = p.envelope,
		.style = p.style,
		.ifindex = p.key.ifindex,
		.mark = hook == TO_POD ? 0 : skb->mark,
		.priority = skb->priority,
	};
	bool for_wrapping = hook == FROM_TUNNEL || (hook == TO_UNDERLAY && probe->for_wrapping);
	struct action *action = for_wrapping ? wrapping_action(probe, number, &departure, hook, v6) :
					       flow_action(&p, probe, number, &departure, hook);

	if (action)
		record(action, probe, number, &departure, p.size);
}

static __always_inline int leave(struct __sk_buff *skb, const enum hook hook)
{
	__u32 number = take_probe_number(skb);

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

SEC("tc")
int from_tunnel(struct __sk_buff *skb)
{
	struct probe *probe = skb->tc_index ? find_probe(skb->tc_index) : NULL;

	// A flow's probe goes on to the pod.
	return probe && probe->for_wrapping ? leave(skb, FROM_TUNNEL) : TC_ACT_UNSPEC;
}

SEC("tc")
int to_tunnel(struct __sk_buff *skb)
{
	if (skb->protocol == bpf_htons(ETH_P_IP))
		return wrap(skb, false);
	if (skb->protocol == bpf_htons(ETH_P_IPV6))
		return wrap(skb, true);
	return TC_ACT_UNSPEC;
}
