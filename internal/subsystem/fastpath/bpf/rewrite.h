// Changing a packet's headers.
#pragma once

#include <linux/if_packet.h>
#include <linux/pkt_cls.h>

#include "parse.h"

#define MAX_IP_LENGTH 0xffff

static __always_inline long write_macs(struct __sk_buff *skb, const struct macs *macs)
{
	return bpf_skb_store_bytes(skb, 0, macs, sizeof(*macs), 0);
}

static __always_inline long strip_tunnel(struct __sk_buff *skb, const bool v6)
{
	long err = bpf_skb_adjust_room(skb, -(int)TUNNEL_OVERHEAD(v6), BPF_ADJ_ROOM_MAC,
				       BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_NO_CSUM_RESET);

	// Of the checksums that the NIC vouches for, the first was the tunnel's.
	if (!err)
		bpf_csum_level(skb, BPF_CSUM_LEVEL_DEC);
	return err;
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
static __always_inline __u16 tunnel_checksum(const struct tunnel_header *h, const struct outer *outer, const struct ip *inner)
{
	__u64 sum = sum_words(&outer->src, sizeof(outer->src)) + sum_words(&outer->dst, sizeof(outer->dst)) +
		    h->udp.length + bpf_htons(IPPROTO_UDP);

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

static __always_inline long write_tunnel(struct __sk_buff *skb, const struct packet *p, const struct outer *outer,
					 __be16 src_port, const bool v6)
{
	const struct ip *inner = &p->ip;
	struct tunnel_header h = {
		.udp.port = {src_port, networks[v6].tunnel_port},
		.udp.length = bpf_htons(inner->length + TUNNEL_HEADER_LEN),
		.vxlan = {outer->vxlan[0], outer->vxlan[1]},
		.macs = p->envelope.macs,
		.ethertype = skb->protocol,
	};

	if (v6)
		h.udp.checksum = tunnel_checksum(&h, outer, inner);
	if (bpf_skb_store_bytes(skb, ETH_HLEN + IP_HEADER_LEN(v6), &h, TUNNEL_HEADER_LEN, 0))
		return -1;

	__u8 ecn = inner->tos & ECN_MASK;
	struct ip ip = {
		.ident = outer->ident | (v6 ? 0 : outer_id(inner, src_port)),
		.length = inner->length + TUNNEL_OVERHEAD(v6),
		.protocol = IPPROTO_UDP,
		.ttl = outer->ttl,
		// As Linux does, which is RFC 3168's rule.
		.tos = outer->dscp | (ecn == ECN_CE ? ECN_ECT0 : ecn),
	};

	return write_ip(skb, ETH_HLEN, &ip, &outer->src, &outer->dst, v6) ?: write_macs(skb, &outer->macs);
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

// Makes a plain packet, and p, what the slow path would have sent, but for the frame's MAC addresses.
static __always_inline long apply(struct __sk_buff *skb, struct packet *p, struct tuple *to, const struct action *action,
				  const bool v6)
{
	copy(&p->envelope, &action->envelope);
	p->ip.ttl = action->envelope.ttl;
	p->ip.tos = action->envelope.dscp | (p->ip.tos & ECN_MASK);
	skb->mark = action->mark;
	skb->priority = action->priority;
	return translate(skb, ETH_HLEN + IP_HEADER_LEN(v6), &p->key.tuple, to) ?:
		       write_ip(skb, ETH_HLEN, &p->ip, &to->src, &to->dst, v6);
}

// Replaces all of a TCP header but its ports and its options.
static __always_inline long rewrite_tcp(struct __sk_buff *skb, __u32 offset, struct tcp_header *from, struct tcp_header *to)
{
	__u32 difference = bpf_csum_diff((__be32 *)from, sizeof(*from), (__be32 *)to, sizeof(*to), 0);

	return bpf_skb_store_bytes(skb, offset, to, sizeof(*to), 0) ?:
		       bpf_l4_csum_replace(skb, offset + __builtin_offsetof(struct tcp_header, checksum), 0, difference, 0);
}
