/* Changes to the stream as a whole: close, clear, and the coming and going of producers. */
#include "delivery.h"

#include <string.h>

void stream_close(Segment *s, bool cancel) {
    Header *h = s->h;
    if (!h->closed) {
        SET(s, h->closed_by, peer_of(s, s->me)->pid);
        SET(s, h->closed_at, os_wall_time());
    }
    SET(s, h->closed, MAX(h->closed, (u64)(cancel ? CANCELLED : CLOSED)));
}

/* This takes many transactions, yet must seem to be one. So the first sets `clearing`, and if we are killed, the next
 * holder finishes the job before it does anything else. */
void stream_clear(Segment *s) {
    MAY_COMMIT(s);
    SET(s, s->h->clearing, 1);
    if (s->extension)
        ADD(s, s->extension->clears, 1);
    claim_release(s);
    journal_commit(s);
    s->storage->drop_all(s);
    SET(s, s->h->clearing, 0);
    journal_commit(s);
}

/* A new producer takes the place of the one that was lost first. */
Status producer_begin(Segment *s, Ticket **producer) {
    Status status = ticket_ensure(s);
    if (status)
        return status;
    *producer = ticket_new(s, TICKET_PRODUCER, 0);
    SET(s, (*producer)->pid, peer_of(s, s->me)->pid);
    Ticket *lost = ticket_first(s, TICKET_LOST);
    if (lost) {
        if (lost->traceback)
            heap_free(s, AT(s, lost->traceback));
        ticket_become(s, lost, TICKET_FREE);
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
void producer_fail(Segment *s, Ticket *producer, const char *traceback, u64 length) {
    void *block;
    if (heap_alloc(s, LINE + round_up(length, LINE), false, &block) == ST_OK) {
        memcpy((char *)block + LINE, traceback, length);
        SET(s, producer->traceback, OFFSET(s, block));
        SET(s, producer->traceback_length, length);
    }
    ticket_become(s, producer, TICKET_LOST);
}
