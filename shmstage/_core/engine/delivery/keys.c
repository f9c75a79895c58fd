/* The delivery rules that only keys need. Their aim is that a reader who waits for keys in order cannot deadlock with
 * writers who have filled the container with later keys. */
#include "delivery.h"

#define TIME_TO_RETURN                                                                                                 \
    (300 * MILLISECOND) /* in which other containers also find a dead peer, and take back its leases */

static bool has_ticket(const Segment *s, TicketKind kind, i64 key) {
    FOR_LIST(s, t, kind)
        if (t->key == key && !(t->flags & WANT_PEEK))
            return true;
    return false;
}

static bool shares_a_component(const Segment *s, const u64 *mask, const u64 *other) {
    for (u64 i = 0; i < mask_words(s); i++)
        if (mask[i] & other[i])
            return true;
    return !mask_words(s);
}

static bool is_writing(const Segment *s, const Ticket *t, const void *mask) {
    return shares_a_component(s, record_mask(AT(s, t->record)), mask) && peer_is_alive(s, t->owner);
}

bool key_is_being_written(const Segment *s, const Arrival *arrival) {
    return s->storage->has_keys && !arrival->replaces && reservations_any(s, arrival->key, is_writing, arrival->mask);
}

/* A reader that polls with a timeout is in the wait queue only now and then, so its last miss counts too. */
static bool has_missed(const Peer *peer) {
    return __atomic_load_n(&peer->has_missed, __ATOMIC_ACQUIRE) && LOAD(peer->owner) & PEER_LIVE && !peer->detached;
}

static bool was_missed(const Segment *s, i64 key) {
    for (const Peer *peer = s->h->peers; peer < s->h->peers + s->h->peers_used; peer++)
        if (has_missed(peer) && peer->missed_key == key)
            return true;
    return false;
}

/* It asks the kernel, as no element may be dropped for an owner that has died and not yet been found. */
bool key_is_discarded(const Segment *s, i64 key) {
    const Ticket *t =
        s->storage->has_keys && EXTENDED(s, discards) ? index_find(s, s->extension->discard_index, key) : NULL;
    return t && !ticket_is_orphan(s, t) && peer_is_alive(s, t->owner);
}

bool key_is_awaited(const Segment *s, i64 key) {
    return s->storage->has_keys &&
           (was_missed(s, key) || key_is_discarded(s, key) || has_ticket(s, TICKET_WATCHER, key));
}

bool key_is_incomplete(const Segment *s, i64 key) {
    return s->h->incomplete && index_find(s, s->h->incomplete_index, key);
}

bool key_has_no_writer(const Segment *s, i64 key) {
    return s->storage->has_keys && !has_ticket(s, TICKET_WRITER, key) && !reservations_any(s, key, NULL, NULL);
}

bool key_is_leased(const Segment *s, i64 key) {
    const Record *r = keyed_entry(s, key);
    return r && record_is_hidden(r);
}

static bool is_owed(const Segment *s, i64 key) { return !keyed_entry(s, key) && key_has_no_writer(s, key); }

/* A worker has died with the job of the awaited key, and the others wait here with later keys, so none can redo it.
 * One that gets past the limits is enough. That must not happen before the death, or it would only block again. */
bool keys_are_stalled(const Segment *s) {
    u64 left_at = LOAD(s->h->peer_left_at);
    if (!mask_words(s) || !left_at || os_now() - left_at < TIME_TO_RETURN)
        return false;
    FOR_LIST(s, t, TICKET_WATCHER)
        if (!(t->flags & (WANT_PEEK | WANT_ANY)) && is_owed(s, t->key))
            return true;
    for (const Peer *peer = s->h->peers; peer < s->h->peers + s->h->peers_used; peer++)
        if (has_missed(peer) && is_owed(s, peer->missed_key))
            return true;
    return false;
}

/* One that adds to an incomplete key need not wait its turn, and one that completes none needs bytes alone. */
bool keys_may_overtake(const Segment *s) {
    return s->storage->has_keys && (s->h->incomplete || s->h->identity.memory_limit);
}
