// The headers on the wire, with one view of both IP versions.
#pragma once

#include <linux/if_ether.h>
#include <linux/in.h>

#include <bpf/bpf_endian.h>

#include "words.h"

#define IPV4_NO_OPTIONS 0x45
#define IPV4_DONT_FRAGMENT bpf_htonl(0x4000)
#define IPV4_FRAGMENT bpf_htonl(0x3fff)
#define IPV4_ID bpf_htonl(0xffff0000)
#define IPV6_FLOW_LABEL bpf_htonl(0xfffff)

enum { ECN_NONE, ECN_ECT1, ECN_ECT0, ECN_CE, ECN_MASK = 3 };
enum { AF_INET = 2, AF_INET6 = 10 };
enum { TCP_FIN = 0x01, TCP_SYN = 0x02, TCP_RST = 0x04, TCP_ACK = 0x10, TCP_URG = 0x20 };

struct ipv4_header {
	__u8 version_ihl, tos;
	__be16 length;
	__be32 id_fragment;
	__u8 ttl, protocol;
	__u16 checksum;
	__be32 src, dst;
};

struct ipv6_header {
	__be32 version_class_label;
	__be16 payload_length;
	__u8 protocol, ttl;
	union address src, dst;
};

// Without options.
struct tcp_header {
	__be32 ports, seq, ack;
	__u8 data_offset, flags;
	__be16 window;
	__u16 checksum;
	__be16 urgent;
};

struct udp_header {
	__be16 port[2], length;
	__u16 checksum;
};

// All that lies between the outer IP header and the inner one.
struct tunnel_header {
	struct udp_header udp;
	__be32 vxlan[2];
	struct macs macs;
	__be16 ethertype;
	__u16 zero; // Not part of the header.
};

#define TUNNEL_HEADER_LEN __builtin_offsetof(struct tunnel_header, zero)
#define IP_HEADER_LEN(v6) ((v6) ? sizeof(struct ipv6_header) : sizeof(struct ipv4_header))
#define TUNNEL_OVERHEAD(v6) (IP_HEADER_LEN(v6) + TUNNEL_HEADER_LEN)

// An IP header of either version, but for its addresses.
struct ip {
	// IPv4's ID and flags, or IPv6's flow label, in place in their word.
	__be32 ident;
	__u32 length; // With the header.
	__u8 protocol, ttl, tos;
};

static __always_inline __u64 sum_words(const void *data, const int size)
{
	const __u32 *words = data;
	__u64 sum = 0;

	UNROLL
	for (int i = 0; i < size / 4; i++)
		sum += words[i];
	return sum;
}

// The Internet checksum of words that add up to sum.
static __always_inline __u16 checksum(__u64 sum)
{
	UNROLL
	for (int i = 0; i < 4; i++)
		sum = (sum & 0xffff) + (sum >> 16);
	return ~sum;
}

// Reads whole words of a packet. A helper call costs as much as the rest of the
// parsing, so it is only for what lies outside the packet's linear part.
static __always_inline bool read_words(struct __sk_buff *skb, __u32 offset, void *to, const int size)
{
	const __u32 *from = (void *)(long)skb->data + offset;

	if ((void *)from + size > (void *)(long)skb->data_end)
		return !bpf_skb_load_bytes(skb, offset, to, size);
	UNROLL
	for (int i = 0; i < size / 4; i++)
		((__u32 *)to)[i] = from[i];
	return true;
}

#define read_header(skb, offset, header) read_words(skb, offset, header, sizeof(*(header)))

// Refuses a damaged header, a fragment and IPv4 options.
static __always_inline bool read_ip(struct __sk_buff *skb, __u32 offset, struct ip *ip, union address *src,
				    union address *dst, const bool v6)
{
	if (v6) {
		struct ipv6_header h;

		if (!read_header(skb, offset, &h))
			return false;
		ip->ident = h.version_class_label & IPV6_FLOW_LABEL;
		ip->length = sizeof(h) + bpf_ntohs(h.payload_length);
		ip->protocol = h.protocol;
		ip->ttl = h.ttl;
		ip->tos = bpf_ntohl(h.version_class_label) >> 20;
		*src = h.src;
		*dst = h.dst;
		return bpf_ntohl(h.version_class_label) >> 28 == 6;
	}

	struct ipv4_header h;

	if (!read_header(skb, offset, &h))
		return false;
	ip->ident = h.id_fragment;
	ip->length = bpf_ntohs(h.length);
	ip->protocol = h.protocol;
	ip->ttl = h.ttl;
	ip->tos = h.tos;
	src->words[0] = h.src;
	dst->words[0] = h.dst;
	return h.version_ihl == IPV4_NO_OPTIONS && !(h.id_fragment & IPV4_FRAGMENT) && !checksum(sum_words(&h, sizeof(h)));
}

static __always_inline __be32 ipv6_first_word(const struct ip *ip)
{
	return bpf_htonl(6 << 28 | ip->tos << 20) | ip->ident;
}

// Keeps right the sum of the whole packet, which some NICs hand up with it.
static __always_inline long write_ip(struct __sk_buff *skb, __u32 offset, const struct ip *ip, const union address *src,
				     const union address *dst, const bool v6)
{
	if (v6) {
		struct ipv6_header h = {
			.version_class_label = ipv6_first_word(ip),
			.payload_length = bpf_htons(ip->length - sizeof(h)),
			.protocol = ip->protocol,
			.ttl = ip->ttl,
			.src = *src,
			.dst = *dst,
		};

		return bpf_skb_store_bytes(skb, offset, &h, sizeof(h), BPF_F_RECOMPUTE_CSUM);
	}

	struct ipv4_header h = {
		.version_ihl = IPV4_NO_OPTIONS,
		.tos = ip->tos,
		.length = bpf_htons(ip->length),
		.id_fragment = ip->ident,
		.ttl = ip->ttl,
		.protocol = ip->protocol,
		.src = src->words[0],
		.dst = dst->words[0],
	};

	// The header sums to zero, like the one that it replaces.
	h.checksum = checksum(sum_words(&h, sizeof(h)));
	return bpf_skb_store_bytes(skb, offset, &h, sizeof(h), 0);
}
