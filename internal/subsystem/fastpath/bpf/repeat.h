// Doing to a packet, in one step, what the slow path did to an earlier one.
#pragma once

#include <linux/if_packet.h>
#include <linux/pkt_cls.h>

#include "parse.h"

#define MAX_IP_LENGTH 0xffff

static __always_inline long strip_tunnel(struct __sk_buff *skb, const bool v6)
{
	long err = bpf_skb_adjust_room(skb, -(int)TUNNEL_OVERHEAD(v6), BPF_ADJ_ROOM_MAC,
				       BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_NO_CSUM_RESET);

	// Of the checksums that the NIC vouches for, the first was the tunnel's.
	if (!err)
		bpf_csum_level(skb, BPF_CSUM_LEVEL_DEC);
	return err;
}

// A program cannot ask for an outer checksum on each segment of a large packet,
// so under IPv6 the VXLAN device wraps those.
static __always_inline bool can_wrap(struct __sk_buff *skb, const bool v6)
{
	return !(v6 && skb->gso_size) && networks[v6].may_wrap;
}

static __always_inline long make_room_for_tunnel(struct __sk_buff *skb, const struct packet *p, const bool v6)
{
	if (p->ip.length + TUNNEL_OVERHEAD(v6) > MAX_IP_LENGTH)
		return -1;
	return bpf_skb_adjust_room(skb, TUNNEL_OVERHEAD(v6), BPF_ADJ_ROOM_MAC,
				   BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_ENCAP_L4_UDP | BPF_F_ADJ_ROOM_ENCAP_L2_ETH |
					   BPF_F_ADJ_ROOM_ENCAP_L2(ETH_HLEN) |
					   (v6 ? BPF_F_ADJ_ROOM_ENCAP_L3_IPV6 : BPF_F_ADJ_ROOM_ENCAP_L3_IPV4));
}

// The outer UDP checksum, which IPv6 requires. It takes no look at the data:
// with its checksum, the inner segment sums to the negative of its pseudo-header.
// That cancels the inner IP header, but for the first word and the hop limit.
static __always_inline __u16 tunnel_checksum(const struct tunnel_header *h, const struct envelope *envelope,
					     const struct ip *inner)
{
	__u64 sum = sum_words(&envelope->outer_src, sizeof(union address)) +
		    sum_words(&envelope->outer_dst, sizeof(union address)) + h->udp.length + bpf_htons(IPPROTO_UDP);

	sum += sum_words(h, sizeof(*h));
	sum += ipv6_first_word(inner);
	sum += bpf_htons(inner->protocol << 8 | inner->ttl);
	sum += (__u16)~bpf_htons(inner->protocol);
	return checksum(sum) ?: 0xffff;
}

// The underlay may fragment the packet, so IPv4 needs an ID. The receiver merges a
// connection's segments only if their IDs count up, as the inner ones do.
static __always_inline __be32 outer_id(const struct ip *inner, __be16 src_port)
{
	if (inner->protocol != IPPROTO_TCP || !(inner->ident & IPV4_ID))
		return bpf_get_prandom_u32() & IPV4_ID;
	return bpf_htonl(((bpf_ntohl(inner->ident) >> 16) + src_port) << 16);
}

static __always_inline long write_tunnel(struct __sk_buff *skb, const struct ip *inner, const struct departure *to,
					 __be16 src_port, const bool v6)
{
	__u8 ecn = inner->tos & ECN_MASK;
	struct ip outer = {
		.ident = to->style.ident | (v6 ? 0 : outer_id(inner, src_port)),
		.length = inner->length + TUNNEL_OVERHEAD(v6),
		.protocol = IPPROTO_UDP,
		.ttl = to->style.ttl,
		// As Linux does, which is RFC 3168's rule.
		.tos = to->style.dscp | (ecn == ECN_CE ? ECN_ECT0 : ecn),
	};
	struct tunnel_header h = {
		.udp.port = {src_port, networks[v6].tunnel_port},
		.udp.length = bpf_htons(inner->length + TUNNEL_HEADER_LEN),
		.vxlan = {to->envelope.vxlan[0], to->envelope.vxlan[1]},
		.macs = to->envelope.inner_macs,
		.ethertype = skb->protocol,
	};

	if (v6)
		h.udp.checksum = tunnel_checksum(&h, &to->envelope, inner);
	return bpf_skb_store_bytes(skb, ETH_HLEN + IP_HEADER_LEN(v6), &h, TUNNEL_HEADER_LEN, 0) ?:
		       write_ip(skb, ETH_HLEN, &outer, &to->envelope.outer_src, &to->envelope.outer_dst, v6);
}

// Gives the transport header at offset its new ports, and a checksum that fits
// them and the new addresses.
static __always_inline long translate(struct __sk_buff *skb, __u32 offset, struct tuple *from, struct tuple *to)
{
	if (same(from, to))
		return 0;

	bool udp = from->protocol == IPPROTO_UDP;
	__u32 at = offset + (udp ? __builtin_offsetof(struct udp_header, checksum) :
				   __builtin_offsetof(struct tcp_header, checksum));
	__u64 flags = udp ? BPF_F_MARK_MANGLED_0 : 0;
	const __u32 both = 2 * sizeof(union address);
	__u32 difference = bpf_csum_diff(from->src.words, both, to->src.words, both, 0);

	return bpf_l4_csum_replace(skb, at, 0, difference, flags | BPF_F_PSEUDO_HDR) ?:
		       bpf_l4_csum_replace(skb, at, from->ports, to->ports, flags | sizeof(to->ports)) ?:
		       bpf_skb_store_bytes(skb, offset, &to->ports, sizeof(to->ports), 0);
}

// Returns TC_ACT_UNSPEC only with the packet untouched.
static __always_inline int repeat(struct __sk_buff *skb, struct packet *p, struct departure *to, const bool from_pod,
				  const bool v6)
{
	const struct macs *macs = &to->envelope.macs;
	__u32 ifindex = to->ifindex, offset = ETH_HLEN;
	bool encapsulate = from_pod && to->envelope.tunnelled;

	if (encapsulate && !can_wrap(skb, v6)) {
		encapsulate = false;
		macs = &to->envelope.inner_macs;
		ifindex = networks[v6].tunnel_ifindex;
	}
	if (encapsulate) {
		if (make_room_for_tunnel(skb, p, v6))
			return TC_ACT_UNSPEC;
		offset += TUNNEL_OVERHEAD(v6);
	} else if (!from_pod && p->envelope.tunnelled && strip_tunnel(skb, v6)) {
		return TC_ACT_UNSPEC;
	}

	p->ip.ttl = to->envelope.ttl;
	p->ip.tos = to->envelope.dscp | (p->ip.tos & ECN_MASK);
	if (translate(skb, offset + IP_HEADER_LEN(v6), &p->key.tuple, &to->tuple) ||
	    write_ip(skb, offset, &p->ip, &to->tuple.src, &to->tuple.dst, v6) ||
	    (encapsulate && write_tunnel(skb, &p->ip, to, to->style.src_port, v6)) ||
	    bpf_skb_store_bytes(skb, 0, macs, sizeof(*macs), 0))
		return TC_ACT_SHOT;

	skb->mark = to->mark;
	skb->priority = to->priority;
	// A pod's frame is addressed to the bridge or beyond, not to its veth.
	if (from_pod)
		bpf_skb_change_type(skb, PACKET_HOST);
	return to->delivery == DELIVERY_PEER ? bpf_redirect_peer(ifindex, 0) : bpf_redirect(ifindex, 0);
}
