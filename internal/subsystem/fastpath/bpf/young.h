// Connections that have just begun, which the programs take on without the agent.
// The packets that open a connection always take the slow path, so every firewall
// judges it, kube-proxy balances it, and conntrack has its entry.
#pragma once

#include "action.h"
#include "rewrite.h"

// How long a connection counts as young. The agent has the same figure.
#define YOUTH (250 * MILLISECOND)

// A resolver asks for both families' addresses from one socket.
#define MAX_ANSWERS 2

static __always_inline enum young_state state_of(__u64 tag)
{
	return tag & YOUNG_STATE_MASK;
}

static __always_inline __u64 tag_of(__u64 hash, enum young_state state)
{
	return (hash & ~(__u64)YOUNG_STATE_MASK) | state;
}

static __always_inline struct young *find_young(__u64 hash)
{
	struct young *young = find_slot(&youngs, hash, YOUNG_BITS);

	if (!young || (young->tag ^ hash) > YOUNG_STATE_MASK)
		return NULL;
	// If a closed connection's last packet is lost, conntrack is still behind when it is sent again.
	return young->opened >= settled_before || state_of(young->tag) == YOUNG_CLOSED ? young : NULL;
}

// Returns a flow's slot in a new state, unless a connection still needs it.
static __always_inline struct young *claim_young(__u64 hash, enum young_state state, __u64 now)
{
	struct young *young = find_slot(&youngs, hash, YOUNG_BITS);

	if (!young)
		return NULL;

	__u64 tag = young->tag;

	if ((state_of(tag) >= YOUNG_OPEN && young->opened >= settled_before) ||
	    __sync_val_compare_and_swap(&young->tag, tag, tag_of(hash, state)) != tag)
		return NULL;
	young->opened = now;
	return young;
}

static __always_inline bool move_young(struct young *young, __u64 hash, enum young_state from, enum young_state to)
{
	return __sync_val_compare_and_swap(&young->tag, tag_of(hash, from), tag_of(hash, to)) == tag_of(hash, from);
}

// UDP. A first datagram that has come out shows how its answers are translated. The
// rest of their action is that of a recent answer from the same port to the same client.

static __always_inline __u64 hash_answers(const struct flow_key *key, const struct tuple *to, const bool v6)
{
	return hash_ends(&key->tuple, key->tuple.port[0], false, KEY_TUPLE, v6) + hash_pair(key->ifindex, 0, KEY_IFINDEX) +
	       hash_ends(to, to->port[0], false, KEY_TO, v6);
}

static __always_inline void expect_answers(const struct probe *probe, const struct packet *p, const bool v6)
{
	__u64 hash = hash_reply_key(&p->key, v6);

	if (bpf_ntohs(probe->key.tuple.port[0]) <= last_named_port || bpf_ntohs(p->key.tuple.port[0]) <= last_named_port)
		return;

	struct young *young = claim_young(hash, YOUNG_QUERY, probe->started);

	if (young) {
		reverse(&young->to, &probe->key.tuple);
		young->digest = hash + hash_ends(&probe->key.tuple, swap_ports(probe->key.tuple.ports), true, KEY_TO, v6);
		young->limit = MAX_ANSWERS;
	}
}

static __always_inline bool is_answer(const struct young *young, const struct packet *p)
{
	return state_of(young->tag) == YOUNG_QUERY && young->limit && p->now < young->opened + YOUTH &&
	       young->opened >= valid_since;
}

static __always_inline bool take_answer(struct young *young, const struct packet *p, struct tuple *to, struct action *action,
					const bool v6)
{
	if (!is_answer(young, p))
		return false;
	copy(to, &young->to);

	__u64 hash = hash_answers(&p->key, to, v6);
	struct action *cached = find_slot(&answers, hash, ANSWER_BITS);

	// The last check is for a slot that another CPU has given to another query.
	if (!cached || !load_action(action, cached, hash + hash_envelope(&p->envelope)) || !is_fresh(&action->seal, p->now) ||
	    p->size > action->max_size || young->digest != p->hash + hash_translation(to, v6))
		return false;
	young->limit--;
	return true;
}

static __always_inline void learn_answers(const struct probe *probe, const struct packet *p, struct action *action, const bool v6)
{
	struct young *young = find_young(probe->hash);

	if (!young || !same(&young->to, &p->key.tuple))
		return;

	__u64 hash = hash_answers(&probe->key, &p->key.tuple, v6);
	struct action *cached = find_slot(&answers, hash, ANSWER_BITS);

	if (cached)
		store_action(cached, action, hash + probe->envelope);
	young->limit = 0;
}

// TCP. The SYN-ACK and its acknowledgement are the probes for the two directions.
// Conntrack sees nothing more, until the connection ends or stops being young.

// What may go unseen is a part of the first window, so that the next packets that
// conntrack sees are still within that.
static __always_inline __u32 unseen_limit(__u16 window)
{
	return window / 4;
}

static __always_inline void note_syn(const struct packet *p)
{
	struct young *client = claim_young(p->hash, YOUNG_HANDSHAKE, p->now);

	if (client) {
		client->peer = 0;
		client->limit = unseen_limit(p->window); // The server's, until it has a slot.
	}
}

static __always_inline void learn_direction(struct young *young, const struct probe *probe, const struct packet *p,
					    struct action *action, const bool v6)
{
	young->end = young->shown_end = p->end;
	young->ack = young->shown_ack = p->ack;
	young->from_client = probe->purpose == FOR_HANDSHAKE;
	young->finished = young->hid_fin = false;
	copy(&young->key, &probe->key);
	copy(&young->to, &p->key.tuple);
	store_action(&young->action, action, probe->hash + probe->envelope + hash_translation(&p->key.tuple, v6));
}

static __always_inline void learn_syn_ack(const struct probe *probe, const struct packet *p, struct action *action, const bool v6)
{
	__u64 client_hash = hash_reply_key(&p->key, v6);
	struct young *client = find_young(client_hash);

	// The server has accepted a later connection from the port, whose entry is not the agent's to settle.
	if (client && state_of(client->tag) >= YOUNG_OPEN && after(p->ack, client->end)) {
		struct young *former = find_young(client->peer);

		client->tag = 0;
		if (former)
			former->tag = 0;
	}
	if (!client || state_of(client->tag) != YOUNG_HANDSHAKE || client->peer)
		return;

	struct young *server = claim_young(probe->hash, YOUNG_HANDSHAKE, probe->started);

	if (!server || server == client)
		return;
	learn_direction(server, probe, p, action, v6);
	server->peer = client_hash;
	server->limit = p->end + client->limit;
	client->peer = probe->hash;
	client->limit = p->ack + unseen_limit(p->window);
}

static __always_inline void learn_handshake(const struct probe *probe, const struct packet *p, struct action *action, const bool v6)
{
	struct young *client = find_young(probe->hash);
	__u64 server_hash = hash_reply_key(&p->key, v6);
	struct young *server = find_young(server_hash);

	if (!client || !server || state_of(client->tag) != YOUNG_HANDSHAKE || client->peer != server_hash ||
	    server->peer != probe->hash || server->end != p->ack || server->ack != p->seq)
		return;
	learn_direction(client, probe, p, action, v6);
	client->opened = server->opened = probe->started;
	if (!move_young(client, probe->hash, YOUNG_HANDSHAKE, YOUNG_OPEN))
		return;
	if (!move_young(server, server_hash, YOUNG_HANDSHAKE, YOUNG_OPEN))
		client->tag = 0;
	else if (last_opened < probe->started)
		last_opened = probe->started;
}

static __always_inline void follow(struct young *young, const struct packet *p)
{
	if (after(p->end, young->end))
		young->end = p->end;
	if (p->flags & TCP_ACK && after(p->ack, young->ack))
		young->ack = p->ack;
	young->finished |= p->flags & TCP_FIN;
}

// Reports whether a packet is the client's last: both ends have finished, and all
// their data has arrived.
static __always_inline bool is_last(const struct young *young, const struct young *peer, const struct packet *p)
{
	bool fin = p->flags & TCP_FIN;

	return young->from_client && (fin || young->finished) && peer->finished && !p->data && p->ack == peer->end &&
	       !after(p->seq - !fin, peer->ack);
}

// Reports whether a segment with a closed connection's key may answer the SYN of a later one.
// Conntrack must see that as it is, or it calls the client's next packet invalid.
static __always_inline bool is_of_successor(const struct young *young, const struct packet *p)
{
	if (state_of(young->tag) != YOUNG_CLOSED || (p->flags & (TCP_SYN | TCP_ACK)) != TCP_ACK)
		return false;
	// A server in TIME_WAIT repeats its last acknowledgement, which the client resets.
	if (!young->from_client && !p->data && !(p->flags & (TCP_FIN | TCP_RST)) && !after(p->ack, young->ack))
		return true;

	struct young *peer = find_young(young->peer);

	return peer && (state_of(peer->tag) < YOUNG_CLOSED || after(p->ack, peer->end));
}

// Reports whether conntrack may miss a FIN of the connection's, so that only show_segment can end its entry.
static __always_inline bool may_hide_fin(const struct young *young)
{
	if (state_of(young->tag) != YOUNG_CATCHING_UP)
		return state_of(young->tag) > YOUNG_HANDSHAKE;

	struct young *peer = find_young(young->peer);

	return young->hid_fin || (peer && peer->hid_fin);
}

static __always_inline bool take_segment(struct young *young, const struct packet *p, struct tuple *to, struct action *action,
					 const bool v6)
{
	enum young_state state = state_of(young->tag);
	// If a reset is not the last that conntrack sees, the next connection from that port inherits
	// the entry. So what follows one is carried for as long as any action may hold.
	bool closed = state == YOUNG_CLOSED && !p->data;

	if ((!closed && (state != YOUNG_OPEN || p->now >= young->opened + YOUTH)) || p->flags & (TCP_SYN | TCP_RST) ||
	    after(p->end, young->limit))
		return false;
	if (young->from_client && (p->flags & TCP_FIN || young->finished)) {
		struct young *peer = find_young(young->peer);

		if (!peer || is_last(young, peer, p))
			return false;
	}
	copy(to, &young->to);
	if (!load_action(action, &young->action, p->hash + hash_envelope(&p->envelope) + hash_translation(to, v6)) ||
	    (closed ? p->now >= action->seal.learned + ACTION_TIME : !is_fresh(&action->seal, p->now)) || p->size > action->max_size)
		return false;
	follow(young, p);
	young->hid_fin |= p->flags & TCP_FIN;
	return true;
}

// Conntrack would call a packet invalid that acknowledges data which it has not seen,
// and it cannot tell that a connection is over whose FIN it has not seen. So on its way
// through the node such a packet has older numbers, or is a reset. The unused urgent
// pointer holds the difference, and the hook where the packet leaves undoes the change.

static __always_inline bool disguise(struct __sk_buff *skb, __u32 tag, __u32 difference, const bool v6)
{
	const __u32 offset = ETH_HLEN + IP_HEADER_LEN(v6);
	struct tcp_header from, to;

	if (difference > 0xffff || skb->tc_index || !read_header(skb, offset, &from) || from.urgent || from.flags & TCP_URG)
		return false;
	to = from;
	to.urgent = bpf_htons(difference);
	if (tag == TAG_RESET) {
		tag |= from.flags;
		to.flags = TCP_RST;
		to.seq = bpf_htonl(bpf_ntohl(from.seq) - difference);
	} else {
		to.ack = bpf_htonl(bpf_ntohl(from.ack) - difference);
	}
	if (rewrite_tcp(skb, offset, &from, &to))
		return false;
	skb->tc_index = tag;
	return true;
}

static __always_inline void undisguise(struct __sk_buff *skb, __u32 tag, const bool v6)
{
	const __u32 offset = ETH_HLEN + IP_HEADER_LEN(v6);
	struct tcp_header from, to;
	__u8 protocol = 0;

	// An ICMP error about the packet, or a tunnel's packet around it, may have its tag.
	bpf_skb_load_bytes(skb, ETH_HLEN + (v6 ? __builtin_offsetof(struct ipv6_header, protocol) :
						 __builtin_offsetof(struct ipv4_header, protocol)), &protocol, 1);
	if (protocol != IPPROTO_TCP || !read_header(skb, offset, &from))
		return;
	to = from;
	to.urgent = 0;
	if ((tag & TAG_KIND) == TAG_RESET) {
		// During an upgrade, the tag may be from a program that meant something else by it.
		if (from.flags != TCP_RST)
			return;
		to.flags = tag;
		to.seq = bpf_htonl(bpf_ntohl(from.seq) + bpf_ntohs(from.urgent));
	} else {
		to.ack = bpf_htonl(bpf_ntohl(from.ack) + bpf_ntohs(from.urgent));
	}
	rewrite_tcp(skb, offset, &from, &to);
}

// Readies for the slow path a segment of a connection that is past its handshake. All
// later ones follow it, and so bring conntrack up to date.
static __always_inline void show_segment(struct __sk_buff *skb, struct young *young, const struct packet *p, const bool v6)
{
	struct young *peer = find_young(young->peer);

	if (!peer)
		return;

	bool reset = p->flags & TCP_RST, ends = reset ? p->seq == young->end : is_last(young, peer, p);
	bool missed = young->hid_fin || peer->hid_fin || (reset && p->seq != peer->shown_ack);
	bool behind = after(young->end, young->shown_end);

	follow(young, p);
	// A reset closes an entry only with the very number that the other end last acknowledged.
	bool closed = ends && missed && disguise(skb, TAG_RESET, p->seq - peer->shown_ack, v6);

	if (closed || (ends && !missed)) {
		young->tag = tag_of(p->hash, YOUNG_CLOSED);
		peer->tag = tag_of(young->peer, YOUNG_CLOSED);
		// So that the answer to a FIN that is sent again does not pass for a repeat.
		if (p->flags & TCP_FIN)
			peer->ack = p->seq;
	}
	if (closed)
		return;
	// Conntrack has seen both FINs, and would stay in LAST_ACK without the server's last packet.
	if (ends && !reset)
		peer->limit = peer->end - 1;
	move_young(young, p->hash, YOUNG_OPEN, YOUNG_CATCHING_UP);
	move_young(peer, young->peer, YOUNG_OPEN, YOUNG_CATCHING_UP);
	if (p->flags & TCP_ACK) {
		__u32 ack = p->ack, shown = peer->shown_end;

		if (after(ack, shown) && disguise(skb, TAG_OLD_ACK, ack - shown, v6))
			ack = shown;
		if (after(ack, young->shown_ack))
			young->shown_ack = ack;
	}
	// The other end may acknowledge unseen data at any time, on another CPU. So
	// that data counts as shown only when this packet has come out: see catch_up.
	if (behind && !skb->tc_index)
		skb->tc_index = TAG_CATCH_UP;
	else if (!behind && after(p->end, young->shown_end))
		young->shown_end = p->end;
}

// For a tagged segment that has passed conntrack, and is leaving the node.
static __always_inline void catch_up(const struct packet *p, const bool v6)
{
	struct young *peer = find_young(hash_reply_key(&p->key, v6));
	struct young *young = peer && state_of(peer->tag) > YOUNG_HANDSHAKE ? find_young(peer->peer) : NULL;

	if (young && after(p->end, young->shown_end))
		young->shown_end = p->end;
}
