// Reading a TCP or UDP packet, plain or in VXLAN.
#pragma once

#include "headers.h"

struct packet {
	// When it was seen, and the hash of its key. Parsing sets neither.
	__u64 now, hash;
	struct flow_key key;
	struct envelope envelope;
	// The inner header, with the ECN bits that decapsulation would give it.
	struct ip ip;
	// What the packet, or each of its segments, counts against an MTU.
	__u32 size;
	// Something that forwarding and NAT leave alone.
	__u32 fingerprint;
	// For TCP. A SYN and a FIN count toward end, and not toward data.
	__u32 seq, end, ack, data;
	__u16 window;
	__u8 flags;
	// Only the slow path treats the packet right.
	bool unusual;
	// Decapsulation changes its ECN bits.
	bool remarked;
};

static __always_inline bool after(__u32 a, __u32 b)
{
	return (__s32)(b - a) < 0;
}

static __always_inline bool parse_tcp(struct __sk_buff *skb, __u32 offset, struct packet *p, __u32 *headers_len)
{
	struct tcp_header h;

	if (!read_header(skb, offset, &h))
		return false;
	*headers_len += (h.data_offset >> 4) * 4;
	p->key.tuple.ports = h.ports;
	p->fingerprint ^= h.seq;
	p->flags = h.flags;
	p->window = bpf_ntohs(h.window);
	p->seq = bpf_ntohl(h.seq);
	p->ack = bpf_ntohl(h.ack);
	p->data = p->ip.length - *headers_len;
	p->end = p->seq + p->data + (h.flags & TCP_FIN) + (h.flags & TCP_SYN) / TCP_SYN;
	p->unusual |= h.flags & TCP_URG || !(h.flags & (TCP_SYN | TCP_RST | TCP_ACK)) || h.data_offset >> 4 < sizeof(h) / 4;
	return true;
}

// Reads on from the IP header at offset, which is in p.
static __always_inline bool parse_transport(struct __sk_buff *skb, __u32 offset, struct packet *p, const bool v6)
{
	__u32 headers_len = IP_HEADER_LEN(v6);

	// Ethernet pads short frames. Nothing else may follow the packet.
	if (offset + p->ip.length != skb->len)
		p->unusual |= skb->len > ETH_ZLEN || offset + p->ip.length > skb->len || is_pod(skb->ifindex);
	p->key.ifindex = skb->ifindex;
	p->key.tuple.protocol = p->ip.protocol;
	p->key.tuple.family = v6;
	p->envelope.ttl = p->ip.ttl;
	p->envelope.dscp = p->ip.tos & ~ECN_MASK;
	p->fingerprint = p->ip.ident;
	if (p->ip.protocol == IPPROTO_TCP) {
		if (!parse_tcp(skb, offset + IP_HEADER_LEN(v6), p, &headers_len))
			return false;
	} else if (p->ip.protocol == IPPROTO_UDP) {
		struct udp_header h;

		if (!read_header(skb, offset + IP_HEADER_LEN(v6), &h))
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

// Reads the first two headers into p, which must be zero.
static __always_inline bool parse_ip(struct __sk_buff *skb, struct packet *p, const bool v6)
{
	return !skb->vlan_present && read_ip(skb, ETH_HLEN, &p->ip, &p->key.tuple.src, &p->key.tuple.dst, v6) &&
	       read_header(skb, 0, &p->envelope.macs);
}

// Reports whether a packet, after parse_ip, is for the tunnel's port.
static __always_inline bool is_tunnelled(struct __sk_buff *skb, const struct packet *p, const bool v6)
{
	struct udp_header h;

	return p->ip.protocol == IPPROTO_UDP && networks[v6].tunnel_port && read_header(skb, ETH_HLEN + IP_HEADER_LEN(v6), &h) &&
	       h.port[1] == networks[v6].tunnel_port;
}

// Moves what parse_ip has read to outer, and reads the frame inside into p.
static __always_inline bool parse_tunnelled(struct __sk_buff *skb, struct packet *p, struct outer *outer, __be16 *src_port,
					    const bool v6)
{
	struct tuple *tuple = &p->key.tuple;
	__u8 outer_ecn = p->ip.tos & ECN_MASK;
	struct tunnel_header h;

	if (ETH_HLEN + p->ip.length != skb->len || !read_header(skb, ETH_HLEN + IP_HEADER_LEN(v6), &h))
		return false;
	if (h.ethertype != skb->protocol || bpf_ntohs(h.udp.length) != p->ip.length - IP_HEADER_LEN(v6) || (v6 && !h.udp.checksum))
		return false;

	copy(&outer->macs, &p->envelope.macs);
	copy(&outer->src, &tuple->src);
	copy(&outer->dst, &tuple->dst);
	outer->vxlan[0] = h.vxlan[0];
	outer->vxlan[1] = h.vxlan[1];
	outer->ident = v6 ? p->ip.ident : p->ip.ident & IPV4_DONT_FRAGMENT;
	outer->ttl = p->ip.ttl;
	outer->dscp = p->ip.tos & ~ECN_MASK;
	outer->zero = 0;
	*src_port = h.udp.port[0];
	copy(&p->envelope.macs, &h.macs);
	if (!read_ip(skb, ETH_HLEN + TUNNEL_OVERHEAD(v6), &p->ip, &tuple->src, &tuple->dst, v6))
		return false;

	// RFC 6040, section 4.2.
	__u8 ecn = p->ip.tos & ECN_MASK;

	if (ecn == ECN_NONE) {
		p->unusual = outer_ecn != ECN_NONE;
	} else if (outer_ecn == ECN_CE || (outer_ecn == ECN_ECT1 && ecn == ECN_ECT0)) {
		p->ip.tos = (p->ip.tos & ~ECN_MASK) | outer_ecn;
		p->remarked = true;
	}
	return parse_transport(skb, ETH_HLEN + TUNNEL_OVERHEAD(v6), p, v6);
}
