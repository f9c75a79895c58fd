/* Participants: producing() and consuming() blocks. The ticket of each producer that is lost stays, and so does that of
 * the consumer that ends last, until a new participant of its side takes its place. The other side's admissions go by
 * those. */
#include "delivery.h"

#include <string.h>

Status participant_begin(Segment *s, TicketKind kind, Ticket **t) {
    Status status = ticket_ensure(s);
    if (status)
        return status;
    *t = ticket_new(s, kind, 0);
    SET(s, (*t)->pid, peer_of(s, s->me)->pid);
    SET_UNJOURNALLED((*t)->since, os_now());
    SET(s, (*t)->flags, kind == TICKET_PRODUCER && s->h->closed ? BEGAN_CLOSED : 0);
    Ticket *replaced = ticket_first(s, kind == TICKET_PRODUCER ? TICKET_LOST : TICKET_LAST_CONSUMER);
    if (replaced) {
        if (replaced->traceback)
            heap_free(s, AT(s, replaced->traceback));
        ADD(s, s->h->producers_replaced, kind == TICKET_PRODUCER);
        ticket_become(s, replaced, TICKET_FREE);
    }
    return ST_OK;
}

/* The ticket stays even when there is no room for its text. */
static void leave_behind(Segment *s, Ticket *t, TicketKind kind, const char *traceback, u64 length) {
    void *block;
    if (length && heap_alloc(s, LINE + round_up(length, LINE), false, &block) == ST_OK) {
        memcpy((char *)block + LINE, traceback, length);
        SET(s, t->traceback, OFFSET(s, block));
        SET(s, t->traceback_length, length);
    }
    SET(s, t->flags, traceback ? 0 : ENDED_WELL);
    ticket_become(s, t, kind);
}

void participant_end(Segment *s, Ticket *t, const char *traceback, u64 length) {
    MAY_COMMIT(s);
    Header *h = s->h;
    if (t->kind == TICKET_CONSUMER && !t->prev && !t->next) {
        leave_behind(s, t, TICKET_LAST_CONSUMER, traceback, length);
    } else if (t->kind == TICKET_CONSUMER || (traceback && t->flags & BEGAN_CLOSED)) {
        ticket_become(s, t, TICKET_FREE);
    } else if (traceback) {
        leave_behind(s, t, TICKET_LOST, traceback, length);
    } else {
        ticket_become(s, t, TICKET_FREE);
        ADD(s, h->producers_done, 1);
        if (h->producers_done == h->identity.producers)
            stream_close(s, false);
    }
}
