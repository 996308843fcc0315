// The fast path's tc programs, one for each side of a pod's veth, the underlay and the VXLAN device.
// TC_ACT_UNSPEC hands a packet to the next filter, and then to the slow path.
//
// A flow leads from one of those interfaces to another. What lies between the VXLAN
// device and the underlay is learned apart, in tunnel.h.

#include "flow.h"
#include "tunnel.h"
#include "young.h"

// The kernel offers bpf_check_mtu only to programs that declare a licence compatible with the GPL.
char declared_license[] SEC("license") = "Dual BSD/GPL";

// What is known of a packet's flow, and what to do with the packet if it is carried.
struct plan {
	struct young *young;
	struct flow *flow;
	struct action action;
	struct tuple to;
};

// A frame that is still in the tunnel's packet has the key that it would have at the device.
static __always_inline bool is_unwrapping(struct __sk_buff *skb, const struct packet *p)
{
	return p->key.ifindex != skb->ifindex;
}

// Reports whether a packet is to be carried. If not, it has changed nothing.
static __always_inline bool decide(struct __sk_buff *skb, const struct packet *p, struct plan *plan, const bool v6)
{
	const bool tcp = p->ip.protocol == IPPROTO_TCP;
	// A batch of datagrams is cut up at its socket, which a NIC's offload flags could mislead.
	bool fit = p->now < flows_until && !p->unusual && p->ip.ttl > 1 && (tcp || !skb->gso_size || is_pod(skb->ifindex));
	// A program cannot clear a large packet's tunnel offload flags. A socket ignores
	// them, but they would mislead a NIC further on.
	bool for_sockets_only = skb->gso_size && is_unwrapping(skb, p);

	plan->flow = NULL;
	plan->young = find_young(p->hash);
	if (plan->young && is_of_successor(plan->young, p))
		plan->young = NULL;
	if (plan->young && fit && !for_sockets_only && p->now < young_until &&
	    (tcp ? take_segment(plan->young, p, &plan->to, &plan->action, v6) :
		   take_answer(plan->young, p, &plan->to, &plan->action, v6)))
		return true;
	// The agent may have admitted it already, at the request of an earlier connection from the port.
	if (plan->young && !(p->flags & TCP_SYN) && may_hide_fin(plan->young))
		return false;

	plan->flow = bpf_map_lookup_elem(&flows, &p->key);
	if (!plan->flow || !fit || !take_flow(plan->flow, p, &plan->to, &plan->action, v6) ||
	    (for_sockets_only && !plan->action.to_socket))
		return false;
	count_flow(plan->flow, p);
	return true;
}

// Does to a plain packet, in one step, what the slow path did to an earlier one.
static __always_inline int carry(struct __sk_buff *skb, struct packet *p, struct plan *plan, const bool v6)
{
	struct counters *total = counters();
	__u32 ifindex = plan->action.ifindex;
	bool to_peer = plan->action.to_peer;

	if (total) {
		total->packets++;
		total->bytes += p->ip.length;
	}
	if (apply(skb, p, &plan->to, &plan->action, v6))
		return TC_ACT_SHOT;
	// A pod's frame is addressed to the bridge or beyond, not to its veth.
	if (skb->pkt_type != PACKET_HOST)
		bpf_skb_change_type(skb, PACKET_HOST);
	if (ifindex == networks[v6].tunnel_ifindex && ifindex != p->key.ifindex) {
		int verdict = wrap(skb, p, false, v6);

		if (verdict != TC_ACT_UNSPEC)
			return verdict;
	}
	if (write_macs(skb, &p->envelope.macs))
		return TC_ACT_SHOT;
	return to_peer ? bpf_redirect_peer(ifindex, 0) : bpf_redirect(ifindex, 0);
}

// On the underlay, a packet for a Service or for a masqueraded pod looks like one for
// the node. A TCP flow of those is admitted with that of the other direction.
static __always_inline bool is_of_pod(const struct packet *p, const bool v6)
{
	return !is_underlay(p->key.ifindex) || in_pod_network(&p->key.tuple.dst, v6) || in_pod_network(&p->key.tuple.src, v6);
}

// Readies a plain packet for the slow path, and makes it a probe if there is something to learn.
static __always_inline void show(struct __sk_buff *skb, const struct packet *p, const struct plan *plan, const bool v6)
{
	const bool tcp = p->ip.protocol == IPPROTO_TCP, takes_young = p->now < young_until;
	struct young *young = plan->young;
	enum young_state state = young ? state_of(young->tag) : YOUNG_FREE;
	enum purpose purpose;

	if (plan->flow) {
		show_flow(skb, plan->flow, p);
		if (!(p->flags & TCP_SYN))
			return;
	}
	if (p->flags & TCP_SYN) {
		if (young && state == YOUNG_CLOSED)
			move_young(young, p->hash, YOUNG_CLOSED, YOUNG_FREE);
		else if (young)
			move_young(young, p->hash, YOUNG_OPEN, YOUNG_CATCHING_UP);
		if (!takes_young || p->data)
			return;
		if (!(p->flags & TCP_ACK)) {
			note_syn(p);
			return;
		}
		purpose = FOR_SYN_ACK;
	} else if (young && state == YOUNG_HANDSHAKE && takes_young && !p->data && !(p->flags & (TCP_FIN | TCP_RST))) {
		purpose = FOR_HANDSHAKE;
	} else if (young && takes_young && is_answer(young, p)) {
		purpose = FOR_ANSWER;
	} else {
		if (young && state == YOUNG_HANDSHAKE) {
			move_young(young, p->hash, YOUNG_HANDSHAKE, YOUNG_FREE);
		} else if (young && state > YOUNG_HANDSHAKE) {
			show_segment(skb, young, p, v6);
			if (young->finished)
				return;
		}
		if ((tcp && !is_of_pod(p, v6)) || p->now >= flows_until || p->flags & (TCP_FIN | TCP_RST))
			return;

		enum sighting sighting = sight(p);

		if (sighting == SEEN_BUSY)
			purpose = FOR_ADMISSION;
		else if (sighting == SEEN_FIRST && !tcp && !young && takes_young)
			purpose = FOR_QUERY;
		else
			return;
	}
	start_probe(skb, p, purpose);
}

// How a frame comes out of the tunnel.
struct unwrapping {
	__u32 mark, priority;
};

// Reads the frame inside a packet of the tunnel's into p. Returns false if it is the device's to unwrap.
static __always_inline bool look_inside(struct __sk_buff *skb, struct packet *p, struct unwrapping *unwrapping, const bool v6)
{
	__u64 identity;

	{
		struct outer outer;
		__be16 src_port;

		if (!parse_tunnelled(skb, p, &outer, &src_port, v6) || p->now >= tunnel_until || p->unusual)
			return false;
		identity = inbound_identity(skb, p, &outer, v6);
	}

	struct tunnel_action action;

	p->key.ifindex = networks[v6].tunnel_ifindex;
	p->hash = hash_key(&p->key, v6);
	if (!find_tunnel_action(&action, identity, p->now)) {
		probe_tunnel(skb, p, identity, FOR_UNWRAPPING);
		leave_to_device(p);
		return false;
	}
	*unwrapping = (struct unwrapping){action.mark, action.priority};
	// A busy flow would never leave the device if it always waited for the queue to empty.
	return p->size > SMALL_PACKET || !could_overtake(p);
}

// Takes a frame that is not carried out of the tunnel, and to the device's own hook, which shows it.
static __always_inline int unwrap(struct __sk_buff *skb, const struct packet *p, const struct unwrapping *unwrapping, const bool v6)
{
	// The device merges a stream's segments, which saves more than this would.
	if (skb->gso_size || p->size > SMALL_PACKET || p->remarked || strip_tunnel(skb, v6))
		return leave_to_device(p);
	if (write_macs(skb, &p->envelope.macs))
		return TC_ACT_SHOT;
	skb->mark = unwrapping->mark;
	skb->priority = unwrapping->priority;
	return count_wrapped(bpf_redirect(p->key.ifindex, BPF_F_INGRESS));
}

// Reports whether the pod that a frame is leaving for is the one that it is addressed
// to. A bridge floods a frame for an unknown address to all of them.
static __always_inline bool reaches_pod(const struct packet *p, struct action *action)
{
	struct pod *pod = bpf_map_lookup_elem(&pods, &p->key.ifindex);

	if (!pod)
		return false;

	const __u16 *behind = (void *)pod->mac, *addressed = (void *)p->envelope.macs.dst;

	action->to_peer = pod->direct;
	if (pod->direct)
		action->mark = 0;
	return behind[0] == addressed[0] && behind[1] == addressed[1] && behind[2] == addressed[2];
}

// Learns from a plain packet that is leaving the node as a probe.
static __always_inline void learn(struct __sk_buff *skb, const struct packet *p, __u32 tag, const bool v6)
{
	struct action action = {.envelope = p->envelope, .ifindex = skb->ifindex, .mark = skb->mark, .priority = skb->priority};
	struct probe probe;

	if (skb->mark & MARK_SLOW_PATH || (is_pod(p->key.ifindex) && !reaches_pod(p, &action)) || !end_probe(&probe, tag, p))
		return;
	if (!is_of_pod(p, v6) && !in_pod_network(&probe.key.tuple.src, v6))
		return;
	if (probe.purpose == FOR_ADMISSION) {
		request(REQUEST_ADMISSION, &probe.key, &p->key);
		return;
	}
	if (probe.purpose == FOR_QUERY) {
		expect_answers(&probe, p, v6);
		return;
	}

	// A handshake has no large packet. A segment that is lost for its size is sent again too late to be young.
	bool handshake = probe.purpose == FOR_SYN_ACK || probe.purpose == FOR_HANDSHAKE;

	action.seal.learned = probe.started;
	action.max_size = size_to_allow(skb, p->size, handshake ? MAX_IP_LENGTH : SMALL_PACKET, 0);
	if (probe.purpose == FOR_FLOW)
		learn_flow(&probe, p, &action, v6);
	else if (probe.purpose == FOR_SYN_ACK)
		learn_syn_ack(&probe, p, &action, v6);
	else if (probe.purpose == FOR_HANDSHAKE)
		learn_handshake(&probe, p, &action, v6);
	else if (probe.purpose == FOR_ANSWER)
		learn_answers(&probe, p, &action, v6);
}

static __always_inline int enter(struct __sk_buff *skb, const bool v6)
{
	// On other interfaces than the VXLAN device, a tag is from another network namespace.
	__u32 tag = take_tag(skb);
	struct unwrapping unwrapping = {};
	struct packet p = {};

	if (!parse_ip(skb, &p, v6))
		return TC_ACT_UNSPEC;
	p.now = bpf_ktime_get_coarse_ns();
	if (is_underlay(skb->ifindex) && is_tunnelled(skb, &p, v6)) {
		if (!look_inside(skb, &p, &unwrapping, v6))
			return TC_ACT_UNSPEC;
	} else {
		if ((is_pod(skb->ifindex) && !in_pod_network(&p.key.tuple.src, v6)) || !parse_transport(skb, ETH_HLEN, &p, v6))
			return TC_ACT_UNSPEC;
		if ((tag & TAG_KIND) == TAG_PROBE && p.key.ifindex == networks[v6].tunnel_ifindex)
			learn_unwrapping(skb, &p, tag);
		p.hash = hash_key(&p.key, v6);
	}
	if (is_of_pod(&p, v6))
		note_traffic(&p);

	struct plan plan;

	if (decide(skb, &p, &plan, v6))
		return is_unwrapping(skb, &p) && strip_tunnel(skb, v6) ? leave_to_device(&p) : carry(skb, &p, &plan, v6);
	if (is_unwrapping(skb, &p))
		return unwrap(skb, &p, &unwrapping, v6);
	show(skb, &p, &plan, v6);
	return TC_ACT_UNSPEC;
}

static __always_inline int leave(struct __sk_buff *skb, const bool v6)
{
	__u32 tag = take_tag(skb);
	__u32 kind = tag & TAG_KIND;
	bool is_probe = kind == TAG_PROBE, catches_up = kind == TAG_CATCH_UP || kind == TAG_OLD_ACK;

	if (kind == TAG_OLD_ACK || kind == TAG_RESET)
		undisguise(skb, tag, v6);
	if (!is_probe && !catches_up && skb->ifindex != networks[v6].tunnel_ifindex)
		return TC_ACT_UNSPEC;

	struct packet p = {};

	if (!parse_ip(skb, &p, v6))
		return TC_ACT_UNSPEC;
	if (is_underlay(skb->ifindex) && is_tunnelled(skb, &p, v6)) {
		learn_wrapping(skb, &p, tag, v6);
		return TC_ACT_UNSPEC;
	}
	if (!parse_transport(skb, ETH_HLEN, &p, v6))
		return TC_ACT_UNSPEC;
	if (is_probe)
		learn(skb, &p, tag, v6);
	else if (catches_up)
		catch_up(&p, v6);
	if (skb->ifindex != networks[v6].tunnel_ifindex)
		return TC_ACT_UNSPEC;
	p.now = bpf_ktime_get_coarse_ns();
	return count_wrapped(wrap(skb, &p, true, v6));
}

#define PROGRAM(name, side)                                                \
	SEC("tc")                                                          \
	int name(struct __sk_buff *skb)                                    \
	{                                                                  \
		if (families[0] && skb->protocol == bpf_htons(ETH_P_IP))   \
			return side(skb, false);                           \
		if (families[1] && skb->protocol == bpf_htons(ETH_P_IPV6)) \
			return side(skb, true);                            \
		return TC_ACT_UNSPEC;                                      \
	}

PROGRAM(twill_ingress, enter)
PROGRAM(twill_egress, leave)
