// The guard's tc programs. They decide nothing themselves: they drop an isolated
// pod's packets that policy's current nftables chains have not seen.
// TC_ACT_UNSPEC hands a packet on to the next program.

#include <stdbool.h>

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

// The loader sets these: the bits of the packet's mark, and the pods' gateways.
volatile const __u32 unchecked, isolated;
volatile const __be32 gateway_v4, gateway_v6[4];

// The rules stamp their version in a packet's priority. The agent raises this after them.
volatile __u32 oldest_version;

// ARRIVING is the stamp's bit for a packet that the receiver's rules have seen. ADMITTED is a
// stamp that never gets old, for the fast path, which repeats it on a flow's later packets.
#define ARRIVING 1
#define ADMITTED 0xffffffff

enum { NEIGHBOR_SOLICITATION = 135, NEIGHBOR_ADVERTISEMENT = 136 };
enum { TCP_FLAGS_OFFSET = 13, TCP_ACK = 0x10 };

#define IPV4_FRAGMENT bpf_htons(0x3fff)

#define load(skb, offset, to) (!bpf_skb_load_bytes(skb, offset, to, sizeof(*(to))))

static __always_inline bool resolves_address(struct __sk_buff *skb)
{
	struct ipv6hdr ip;
	__u8 type;

	if (skb->protocol != bpf_htons(ETH_P_IPV6))
		return skb->protocol == bpf_htons(ETH_P_ARP);
	return load(skb, ETH_HLEN, &ip) && ip.nexthdr == IPPROTO_ICMPV6 && load(skb, ETH_HLEN + sizeof(ip), &type) &&
	       (type == NEIGHBOR_SOLICITATION || type == NEIGHBOR_ADVERTISEMENT);
}

// Kubelet's probes come from the gateway's address. A segment with ACK opens no connection.
static __always_inline bool answers_node(struct __sk_buff *skb)
{
	__u32 tcp = ETH_HLEN;
	__u8 flags;

	if (skb->protocol == bpf_htons(ETH_P_IP)) {
		struct iphdr ip;

		if (!load(skb, ETH_HLEN, &ip) || ip.daddr != gateway_v4 || ip.protocol != IPPROTO_TCP ||
		    ip.frag_off & IPV4_FRAGMENT)
			return false;
		tcp += ip.ihl * 4;
	} else if (skb->protocol == bpf_htons(ETH_P_IPV6)) {
		struct ipv6hdr ip;

		if (!load(skb, ETH_HLEN, &ip) || ip.nexthdr != IPPROTO_TCP)
			return false;
#pragma unroll
		for (int i = 0; i < 4; i++)
			if (ip.daddr.in6_u.u6_addr32[i] != gateway_v6[i])
				return false;
		tcp += sizeof(ip);
	} else {
		return false;
	}
	return load(skb, tcp + TCP_FLAGS_OFFSET, &flags) && flags & TCP_ACK;
}

// A bridge hands a frame for an IEEE 802.1D group address straight to the node, past its own hook.
static __always_inline bool bypasses_bridge(struct __sk_buff *skb)
{
	__u8 mac[ETH_ALEN];

	return skb->pkt_type == PACKET_MULTICAST && load(skb, 0, &mac) &&
	       mac[0] == 0x01 && mac[1] == 0x80 && mac[2] == 0xc2;
}

// On the ingress of an isolated pod's port.
SEC("tc")
int from_isolated(struct __sk_buff *skb)
{
	if (bypasses_bridge(skb))
		return TC_ACT_SHOT;
	if (!resolves_address(skb) && !answers_node(skb))
		skb->mark |= unchecked | isolated;
	return TC_ACT_UNSPEC;
}

static __always_inline bool is_checked(struct __sk_buff *skb)
{
	return !(skb->mark & unchecked) && skb->priority >= oldest_version;
}

static __always_inline int admit(struct __sk_buff *skb, __u32 priority)
{
	skb->mark &= ~isolated;
	skb->priority = priority;
	return TC_ACT_UNSPEC;
}

// On the egress of an isolated pod's port. The node's own packets came in by no interface.
SEC("tc")
int to_isolated(struct __sk_buff *skb)
{
	if (is_checked(skb) && skb->priority & ARRIVING)
		return admit(skb, ADMITTED);
	return !skb->ingress_ifindex || resolves_address(skb) ? TC_ACT_UNSPEC : TC_ACT_SHOT;
}

// On the bridge's other exits: the ports of open pods, and the way up to the node.
SEC("tc")
int to_other(struct __sk_buff *skb)
{
	if (!skb->ingress_ifindex || !(skb->mark & isolated))
		return TC_ACT_UNSPEC;
	return is_checked(skb) ? admit(skb, 0) : TC_ACT_SHOT;
}

// Stands in for any of the others, until it is detached.
SEC("tc")
int pass(struct __sk_buff *skb)
{
	return TC_ACT_UNSPEC;
}
