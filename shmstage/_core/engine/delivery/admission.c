/* Whether a call may go. The caller and whoever would wake it ask this same question, so nobody is woken in vain.
 * For each kind of call, the first row that holds decides:
 *
 *   writer    the stream is cancelled                                       CLOSED
 *             a reader is waiting for its key, or the ring drops its oldest go
 *             a broadcast still awaits subscriptions                        block
 *             a broadcast has no ordinary subscription                      go in turn
 *             capacity is used up, with what those ahead want               block
 *             memory_limit is used up, likewise                             block
 *             otherwise                                                     go in turn
 *
 *   reader    there are enough elements for it and for those ahead          go in turn
 *             it leases a batch, and its first element has come back        go in turn
 *             the stream has ended, and it can make do with what is left    go in turn
 *             the stream has ended                                          END
 *             no producer has failed, or there are enough for it alone      WAIT
 *             nobody is producing, and it can make do with what is left     go in turn
 *             otherwise                                                     LOST
 *
 *   watcher   its element is there                                          go
 *             its element can no longer come                                END
 *             a producer has failed                                         LOST
 *             otherwise                                                     WAIT
 *
 * To block is NO_CONSUMER if the last consumer has ended, and otherwise WAIT. END is WAIT while a lease has
 * elements that the call could use. To a patient call, no producer has failed and no consumer has ended. To one
 * that ignores lost producers none has failed either, and they count towards those whose end closes the stream.
 */
#include "delivery.h"

static Status go_in_turn(Ahead ahead) { return ahead.is_moving ? ST_DEFER : ST_OK; }

static bool is_anyone_inserting(const Segment *s) {
    return ticket_exists(s, TICKET_WRITER) || ticket_exists(s, TICKET_RESERVATION);
}

/* A producer that starts late takes the place of a lost one, so those that are replaced count too. */
static bool is_closed_to(const Segment *s, const Want *want) {
    u64 awaited = s->h->identity.producers, ended = s->h->producers_done + s->h->producers_replaced;
    if (s->h->closed || !(want->flags & WANT_IGNORE) || !awaited || ticket_exists(s, TICKET_PRODUCER))
        return s->h->closed;
    FOR_LIST(s, t, TICKET_LOST)
        ended++;
    return ended >= awaited;
}

static bool has_ended_for(const Segment *s, const Want *want) {
    return s->h->closed == CANCELLED || (is_closed_to(s, want) && !is_anyone_inserting(s));
}

bool stream_has_ended(const Segment *s) { return has_ended_for(s, &(Want){0}); }

static bool lacks_capacity(const Header *h, const Want *want, Ahead ahead) {
    u64 capacity = h->identity.capacity;
    return capacity && want->elements && h->count - h->claimed + h->reserved + ahead.elements >= capacity;
}

static bool lacks_memory(const Header *h, const Want *want, Ahead ahead) {
    u64 limit = h->identity.memory_limit;
    return limit && want->next_bytes && h->nbytes - h->claimed_bytes + ahead.bytes + want->next_bytes > limit;
}

static Status block_writer(const Segment *s, const Want *want) {
    return ticket_exists(s, TICKET_LAST_CONSUMER) && !(want->flags & WANT_PATIENT) ? ST_NO_CONSUMER : ST_WAIT;
}

static Status end_unless_leased(const Segment *s) { return EXTENDED(s, leased) ? ST_WAIT : ST_END; }

static bool has_lost_producer(const Segment *s, const Want *want) {
    return ticket_exists(s, TICKET_LOST) && !(want->flags & (WANT_PATIENT | WANT_IGNORE));
}

static Status writer_admission(const Segment *s, const Want *want, Ahead ahead) {
    if (s->h->closed == CANCELLED)
        return ST_CLOSED;
    if (want->flags & WANT_URGENT || s->drops_oldest)
        return ST_OK;
    if (s->storage->is_broadcast && s->extension->subscriptions_met < s->extension->awaited_subscriptions)
        return block_writer(s, want);
    if (s->storage->is_broadcast && !s->extension->subscriptions)
        return go_in_turn(ahead);
    /* Those ahead may need the very bytes that this key frees once it is complete and read. */
    if (key_is_incomplete(s, want->key_or_position))
        ahead = (Ahead){0};
    if (lacks_capacity(s->h, want, ahead) || lacks_memory(s->h, want, ahead))
        return block_writer(s, want);
    return go_in_turn(ahead);
}

static bool can_make_do(const Header *h, const Want *want) {
    return h->count >= want->elements || (want->flags & WANT_UP_TO && h->count);
}

static bool is_anyone_producing(const Segment *s) {
    return ticket_exists(s, TICKET_PRODUCER) || is_anyone_inserting(s);
}

static Status reader_admission(const Segment *s, const Want *want, Ahead ahead) {
    const Header *h = s->h;
    if (h->count >= ahead.elements + want->elements)
        return go_in_turn(ahead);
    if (want->flags & WANT_LEASE && h->count > ahead.elements && record_was_leased(ring_at(s, ahead.elements)))
        return go_in_turn(ahead);
    if (has_ended_for(s, want))
        return can_make_do(h, want) ? go_in_turn(ahead) : end_unless_leased(s);
    if (!has_lost_producer(s, want) || h->count >= want->elements)
        return ST_WAIT;
    if (!is_anyone_producing(s) && can_make_do(h, want))
        return go_in_turn(ahead);
    return ST_LOST;
}

/* Writers of other keys do not count: they may be waiting for this very reader to give up and take those. */
static bool can_no_longer_come(const Segment *s, const Want *want) {
    return has_ended_for(s, want) ||
           (is_closed_to(s, want) && !(want->flags & WANT_ANY) && key_has_no_writer(s, want->key_or_position));
}

static Status watcher_admission(const Segment *s, const Want *want) {
    if (want->flags & WANT_ANY ? s->h->count > s->h->claimed : s->storage->find(s, want->key_or_position) != NULL)
        return ST_OK;
    if (can_no_longer_come(s, want) && s->storage->has_keys && !(want->flags & WANT_ANY))
        return key_is_leased(s, want->key_or_position) ? ST_WAIT : ST_END;
    if (can_no_longer_come(s, want))
        return end_unless_leased(s);
    return has_lost_producer(s, want) ? ST_LOST : ST_WAIT;
}

Status admission(const Segment *s, const Want *want, Ahead ahead) {
    switch (want->kind) {
    case TICKET_WRITER:
        return writer_admission(s, want, ahead);
    case TICKET_READER:
        return reader_admission(s, want, ahead);
    default:
        return watcher_admission(s, want);
    }
}
