/* The delivery rules that only keys need. Their aim is that a reader who waits for keys in order cannot deadlock with
 * writers who have filled the container with later keys. */
#include "delivery.h"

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

bool key_is_being_written(const Segment *s, const Arrival *arrival) {
    if (!s->storage->has_keys)
        return false;
    FOR_LIST(s, t, TICKET_RESERVATION)
        if (t->key == arrival->key && shares_a_component(s, record_mask(AT(s, t->record)), arrival->mask) &&
            peer_is_alive(s, t->owner))
            return true;
    return false;
}

/* A reader that polls with a timeout is in line only now and then, so its last miss counts too. */
static bool was_missed(const Segment *s, i64 key) {
    for (const Peer *peer = s->h->peers; peer < s->h->peers + s->h->peers_used; peer++)
        if (__atomic_load_n(&peer->has_missed, __ATOMIC_ACQUIRE) && peer->missed_key == key &&
            LOAD(peer->owner) & PEER_LIVE && !peer->detached)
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
    return s->storage->has_keys && !has_ticket(s, TICKET_WRITER, key) && !has_ticket(s, TICKET_RESERVATION, key);
}

/* One that adds to an incomplete key need not wait its turn, and one that completes none needs bytes alone. */
bool keys_may_overtake(const Segment *s) {
    return s->storage->has_keys && (s->h->incomplete || s->h->identity.memory_limit);
}
