// Copying, comparing and hashing structs that have no padding, a word at a time.
#pragma once

#include "state.h"

// Or clang splits a struct into words, each of which takes eight bytes of the small stack.
#define keep_whole(pointer) asm volatile("" : : "r"(pointer))

// Volatile, since clang would first read all of a struct onto the stack.
static __always_inline void copy_words(void *to, const void *from, const int size)
{
	keep_whole(to);
	keep_whole(from);
	UNROLL
	for (int i = 0; i < size / 4; i++)
		((volatile __u32 *)to)[i] = ((const volatile __u32 *)from)[i];
}

#define copy(to, from) copy_words(to, from, sizeof(*(to)))

static __always_inline bool same_words(const void *a, const void *b, const int size)
{
	const __u32 *x = a, *y = b;
	__u32 difference = 0;

	UNROLL
	for (int i = 0; i < size / 4; i++) {
		difference |= x[i] ^ y[i];
		// Or clang makes a branch of each word, and the verifier walks them all.
		barrier_var(difference);
	}
	return !difference;
}

#define same(a, b) same_words(a, b, sizeof(*(a)))

// The hash is NH, from RFC 4418: two inputs collide under a secret key once in
// 2^32. It is a sum, so the hashes of parts add up to that of the whole, as long
// as each part has its own words of the key. These are where they start.
enum { KEY_TUPLE = 0, KEY_IFINDEX = 10, KEY_ENVELOPE = 12, KEY_TO = 16, KEY_OUTER = 16, KEY_ACTION = 32 };

static __always_inline __u64 hash_pair(__u32 a, __u32 b, const int key)
{
	__u64 product = (__u64)(a + secret[key]) * (b + secret[key + 1]);

	barrier_var(product);
	return product;
}

static __always_inline __u64 hash_words(const void *data, const int size, const int key)
{
	const __u32 *words = data;
	__u64 sum = 0;

	UNROLL
	for (int i = 0; i < size / 4; i += 2) {
		sum += hash_pair(words[i], i + 1 < size / 4 ? words[i + 1] : 0, key + i);
		barrier_var(sum);
	}
	return sum;
}

// The hash of a tuple with some other ports, and with its addresses swapped if reversed.
static __always_inline __u64 hash_ends(const struct tuple *t, __be32 ports, const bool reversed, const int key, const bool v6)
{
	const union address *src = reversed ? &t->dst : &t->src, *dst = reversed ? &t->src : &t->dst;
	__u64 sum = hash_pair(ports, t->protocol | v6 << 8, key + 8);

	if (!v6)
		return sum + hash_pair(src->words[0], dst->words[0], key);
	return sum + hash_words(src, sizeof(*src), key) + hash_words(dst, sizeof(*dst), key + 4);
}

static __always_inline __be32 swap_ports(__be32 ports)
{
	return ports << 16 | ports >> 16;
}

static __always_inline __u64 hash_key(const struct flow_key *key, const bool v6)
{
	return hash_ends(&key->tuple, key->tuple.ports, false, KEY_TUPLE, v6) + hash_pair(key->ifindex, 0, KEY_IFINDEX);
}

// The hash of the key of the replies to packets that leave so.
static __always_inline __u64 hash_reply_key(const struct flow_key *out, const bool v6)
{
	return hash_ends(&out->tuple, swap_ports(out->tuple.ports), true, KEY_TUPLE, v6) + hash_pair(out->ifindex, 0, KEY_IFINDEX);
}

static __always_inline __u64 hash_translation(const struct tuple *to, const bool v6)
{
	return hash_ends(to, to->ports, false, KEY_TO, v6);
}

static __always_inline __u64 hash_envelope(const struct envelope *envelope)
{
	return hash_words(envelope, sizeof(*envelope), KEY_ENVELOPE);
}

// Spreads a hash's bits, so that the top ones make a good index.
static __always_inline __u64 mix(__u64 hash)
{
	return hash * 0x9e3779b97f4a7c15;
}

static __always_inline void *find_slot(void *array, __u64 hash, const int bits)
{
	__u32 index = mix(hash) >> (64 - bits);

	return bpf_map_lookup_elem(array, &index);
}

static __always_inline void reverse(struct tuple *to, const struct tuple *from)
{
	copy(&to->src, &from->dst);
	copy(&to->dst, &from->src);
	to->ports = swap_ports(from->ports);
	to->protocol = from->protocol;
	to->family = from->family;
	to->zero = 0;
}
