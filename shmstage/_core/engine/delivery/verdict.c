/* Whether a call may go. The caller and whoever would wake it ask this same question, so nobody is woken in vain.
 * For each kind of call, the first row that holds decides:
 *
 *   writer    the stream is cancelled                                       CLOSED
 *             a reader is waiting for its key                               go
 *             capacity is used up, with what those ahead want               WAIT
 *             memory_limit is used up, likewise                             WAIT
 *             otherwise                                                     go in turn
 *
 *   reader    there are enough elements for it and for those ahead          go in turn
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
 */
#include "delivery.h"

static Status go_in_turn(Ahead ahead) { return ahead.is_moving ? ST_DEFER : ST_OK; }

static bool is_anyone_inserting(const Segment *s) {
    return ticket_exists(s, TICKET_WRITER) || ticket_exists(s, TICKET_RESERVATION);
}

bool stream_has_ended(const Segment *s) {
    return s->h->closed == CANCELLED || (s->h->closed && !is_anyone_inserting(s));
}

static bool lacks_capacity(const Header *h, const Want *want, Ahead ahead) {
    u64 capacity = h->identity.capacity;
    return capacity && want->elements && h->count - h->claimed + h->reserved + ahead.elements >= capacity;
}

static bool lacks_memory(const Header *h, const Want *want, Ahead ahead) {
    u64 limit = h->identity.memory_limit;
    return limit && want->next_bytes && h->nbytes - h->claimed_bytes + ahead.bytes + want->next_bytes > limit;
}

static Status writer_verdict(const Segment *s, const Want *want, Ahead ahead) {
    if (s->h->closed == CANCELLED)
        return ST_CLOSED;
    if (want->flags & WANT_URGENT)
        return ST_OK;
    /* Those ahead may need the very bytes that this key frees once it is complete and read. */
    if (key_is_incomplete(s, want->key_or_position))
        ahead = (Ahead){0};
    if (lacks_capacity(s->h, want, ahead) || lacks_memory(s->h, want, ahead))
        return ST_WAIT;
    return go_in_turn(ahead);
}

static bool can_make_do(const Header *h, const Want *want) {
    return h->count >= want->elements || (want->flags & WANT_UP_TO && h->count);
}

static bool is_anyone_producing(const Segment *s) {
    return ticket_exists(s, TICKET_PRODUCER) || is_anyone_inserting(s);
}

static Status reader_verdict(const Segment *s, const Want *want, Ahead ahead) {
    const Header *h = s->h;
    if (h->count >= ahead.elements + want->elements)
        return go_in_turn(ahead);
    if (stream_has_ended(s))
        return can_make_do(h, want) ? go_in_turn(ahead) : ST_END;
    if (!ticket_exists(s, TICKET_LOST) || h->count >= want->elements)
        return ST_WAIT;
    if (!is_anyone_producing(s) && can_make_do(h, want))
        return go_in_turn(ahead);
    return ST_LOST;
}

/* Writers of other keys do not count: they may be waiting for this very reader to give up and take those. */
static bool can_no_longer_come(const Segment *s, i64 key_or_position) {
    return stream_has_ended(s) || (s->h->closed && key_has_no_writer(s, key_or_position));
}

static Status watcher_verdict(const Segment *s, i64 key_or_position) {
    if (s->storage->find(s, key_or_position))
        return ST_OK;
    if (can_no_longer_come(s, key_or_position))
        return ST_END;
    return ticket_exists(s, TICKET_LOST) ? ST_LOST : ST_WAIT;
}

Status verdict(const Segment *s, const Want *want, Ahead ahead) {
    switch (want->kind) {
    case TICKET_WRITER:
        return writer_verdict(s, want, ahead);
    case TICKET_READER:
        return reader_verdict(s, want, ahead);
    default:
        return watcher_verdict(s, want->key_or_position);
    }
}
