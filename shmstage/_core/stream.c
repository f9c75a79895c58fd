/* Changes to the stream as a whole: close, clear, and the coming and going of producers. */
#include "engine.h"

#include <string.h>

void stream_close(Segment *s, bool cancel) {
    Header *h = s->h;
    if (!h->closed) {
        SET(s, h->closed_by, peer_of(s, s->me)->pid);
        SET(s, h->closed_at, os_wall_time());
    }
    SET(s, h->closed, MAX(h->closed, (u64)(cancel ? CANCELLED : CLOSED)));
}

static void discard_all(Segment *s, u64 *count, u64 *index) {
    for (; *count; journal_commit(s)) {
        Record *r = is_map(s) ? index_first(s, *index) : ring_at(s, 0);
        if (is_map(s))
            index_remove(s, index, r->key);
        SUBTRACT(s, *count, 1);
        SUBTRACT(s, s->h->nbytes, r->cost);
        record_drop(s, r, 1);
    }
}

/* `clearing` is the intent: whoever finds it set finishes the job before doing anything else. */
void stream_clear(Segment *s) {
    Header *h = s->h;
    SET(s, h->clearing, 1);
    SET(s, h->claimed, 0);
    SET(s, h->claimed_bytes, 0);
    journal_commit(s);
    discard_all(s, &h->count, &h->complete_index);
    discard_all(s, &h->incomplete, &h->incomplete_index);
    SET(s, h->clearing, 0);
    journal_commit(s);
}

Status producer_begin(Segment *s, Ticket **producer) {
    Status status = ticket_ensure(s);
    if (status)
        return status;
    *producer = ticket_new(s, TICKET_PRODUCER, 0);
    SET(s, (*producer)->key, peer_of(s, s->me)->pid);
    Ticket *replaced = follow(s, s->h->lists[TICKET_LOST].first);
    if (replaced) {
        if (replaced->block)
            heap_free(s, AT(s, replaced->block));
        ticket_become(s, replaced, TICKET_FREE);
    }
    return ST_OK;
}

void producer_finish(Segment *s, Ticket *producer) {
    Header *h = s->h;
    ticket_become(s, producer, TICKET_FREE);
    ADD(s, h->producers_done, 1);
    if (h->producers_done == h->identity.producers)
        stream_close(s, false);
}

/* The failure is recorded even when there is no room for its text. */
void producer_fail(Segment *s, Ticket *producer, const char *text, u64 length) {
    void *block;
    if (heap_alloc(s, LINE + round_up(length, LINE), false, &block) == ST_OK) {
        memcpy((char *)block + LINE, text, length);
        SET(s, producer->block, OFFSET(s, block));
        SET(s, producer->bytes, length);
    }
    ticket_become(s, producer, TICKET_LOST);
}
