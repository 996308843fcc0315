// Reading a TCP or UDP packet of a local pod's, plain or in VXLAN.
#pragma once

#include "headers.h"

struct packet {
	struct flow_key key;
	struct envelope envelope;
	struct outer_style style;
	// The inner header, with the ECN bits that decapsulation would give it.
	struct ip ip;
	// What the packet, or each of its segments, counts against an MTU.
	__u32 size;
	// Something that forwarding and NAT leave alone.
	__u32 fingerprint;
	// What the packet does to a TCP connection.
	bool opens, closes;
	// It is a SYN or an acknowledgement, with no data.
	bool bare;
	// Only the slow path treats the packet right.
	bool unusual;
};

// Reads on from the outer IP header, which is in p, to the inner one.
static __always_inline bool parse_tunnel(struct __sk_buff *skb, struct packet *p, const bool v6)
{
	struct tuple *tuple = &p->key.tuple;
	__u8 outer_ecn = p->ip.tos & ECN_MASK;
	struct tunnel_header h;

	if (p->ip.protocol != IPPROTO_UDP || !networks[v6].tunnel_port || ETH_HLEN + p->ip.length != skb->len ||
	    !read_header(skb, ETH_HLEN + IP_HEADER_LEN(v6), &h))
		return false;
	if (h.udp.port[1] != networks[v6].tunnel_port || h.ethertype != skb->protocol ||
	    bpf_ntohs(h.udp.length) != p->ip.length - IP_HEADER_LEN(v6) || (v6 && !h.udp.checksum))
		return false;

	p->envelope.tunnelled = true;
	p->envelope.outer_src = tuple->src;
	p->envelope.outer_dst = tuple->dst;
	p->envelope.vxlan[0] = h.vxlan[0];
	p->envelope.vxlan[1] = h.vxlan[1];
	p->envelope.inner_macs = h.macs;
	p->style.ident = v6 ? p->ip.ident : p->ip.ident & IPV4_DONT_FRAGMENT;
	p->style.src_port = h.udp.port[0];
	p->style.ttl = p->ip.ttl;
	p->style.dscp = p->ip.tos & ~ECN_MASK;
	if (!read_ip(skb, ETH_HLEN + TUNNEL_OVERHEAD(v6), &p->ip, &tuple->src, &tuple->dst, v6))
		return false;

	// RFC 6040, section 4.2.
	__u8 ecn = p->ip.tos & ECN_MASK;

	if (ecn == ECN_NONE)
		p->unusual = outer_ecn != ECN_NONE;
	else if (outer_ecn == ECN_CE || (outer_ecn == ECN_ECT1 && ecn == ECN_ECT0))
		p->ip.tos = (p->ip.tos & ~ECN_MASK) | outer_ecn;
	return true;
}

static __always_inline bool parse_transport(struct __sk_buff *skb, __u32 offset, struct packet *p, const bool v6)
{
	__u32 headers_len = IP_HEADER_LEN(v6);

	p->fingerprint = p->ip.ident;
	if (p->ip.protocol == IPPROTO_TCP) {
		struct tcp_header h;

		if (!read_header(skb, offset, &h))
			return false;
		p->key.tuple.ports = h.ports;
		p->fingerprint ^= h.seq;
		p->opens = h.flags & TCP_SYN;
		p->closes = h.flags & (TCP_FIN | TCP_RST);
		p->unusual |= !p->opens && (h.flags & (TCP_ACK | TCP_URG)) != TCP_ACK;
		headers_len += (h.data_offset >> 4) * 4;
		p->bare = !p->closes && p->ip.length == headers_len;
	} else if (p->ip.protocol == IPPROTO_UDP) {
		struct udp_header h;

		if (!read_header(skb, offset, &h))
			return false;
		p->key.tuple.port[0] = h.port[0];
		p->key.tuple.port[1] = h.port[1];
		// The fast path leaves it to the inner checksum to guard the data.
		p->unusual |= !h.checksum;
		headers_len += sizeof(h);
	} else {
		return false;
	}
	p->size = skb->gso_size ? headers_len + skb->gso_size : p->ip.length;
	return p->ip.length >= headers_len;
}

static __always_inline bool has_local_end(const struct tuple *tuple, const enum hook hook, const bool v6)
{
	return in_node_subnet(hook == TO_POD || hook == FROM_UNDERLAY || hook == FROM_TUNNEL ? &tuple->dst : &tuple->src, v6);
}

// Fills p, which must be zero.
static __always_inline bool parse(struct __sk_buff *skb, struct packet *p, const enum hook hook, const bool v6)
{
	struct tuple *tuple = &p->key.tuple;
	__u32 offset = ETH_HLEN;

	if (skb->vlan_present || !read_ip(skb, offset, &p->ip, &tuple->src, &tuple->dst, v6))
		return false;
	if (!has_local_end(tuple, hook, v6)) {
		bool on_underlay = hook == FROM_UNDERLAY || hook == TO_UNDERLAY;

		if (!on_underlay || !parse_tunnel(skb, p, v6) || !has_local_end(tuple, hook, v6))
			return false;
		offset += TUNNEL_OVERHEAD(v6);
	}
	// Ethernet pads short frames. Nothing else may follow the packet.
	if (offset + p->ip.length != skb->len) {
		bool padded = hook != FROM_POD && hook != TO_TUNNEL && skb->len <= ETH_ZLEN && offset + p->ip.length < skb->len;

		p->unusual |= !padded;
	}

	p->key.ifindex = skb->ifindex;
	tuple->protocol = p->ip.protocol;
	tuple->family = v6;
	p->envelope.ttl = p->ip.ttl;
	p->envelope.dscp = p->ip.tos & ~ECN_MASK;
	return parse_transport(skb, offset + IP_HEADER_LEN(v6), p, v6) && read_header(skb, 0, &p->envelope.macs);
}
