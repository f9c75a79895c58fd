/* Letting go. A record's holders are the container and the tickets that name it, and a ticket is
 * released in the same way whether its owner is done with it, has abandoned it or has died. */
#include "engine.h"

void record_drop(Segment *s, Record *r, u64 holders) {
    if (r->holders > holders) {
        SUBTRACT(s, r->holders, holders);
        return;
    }
    if (r->parts) {
        Record *last = r;
        FOR_PARTS(s, part, r)
            last = part;
        heap_free_later(s, AT(s, r->parts), (Block *)last);
    }
    heap_free(s, r);
}

/* Gives back a reservation's room. Its ticket goes on as a view of the block. */
void reservation_refund(Segment *s, Ticket *t) {
    SUBTRACT(s, s->h->reserved, t->slots);
    SUBTRACT(s, s->h->nbytes, t->bytes);
    ticket_become(s, t, TICKET_VIEW);
}

/* Commits the journal. */
void ticket_release(Segment *s, Ticket *t) {
    switch (t->kind) {
    case TICKET_WRITER:
    case TICKET_READER:
    case TICKET_WATCHER:
        wait_end(s, t);
        break;
    case TICKET_PRODUCER:
        ticket_become(s, t, TICKET_LOST);
        break;
    case TICKET_RESERVATION:
        reservation_refund(s, t);
        /* fall through */
    case TICKET_VIEW:
    case TICKET_PEEK:
        if (LOAD(t->fate) & FATE_PINNED)
            break;
        record_drop(s, AT(s, t->block), t->kind == TICKET_PEEK ? ONE_PEEKER + 1 : 1);
        ticket_become(s, t, TICKET_FREE);
        break;
    case TICKET_BATCH:
        for (Record *r; (r = follow(s, t->block)); journal_commit(s)) {
            SET(s, t->block, r->batch);
            record_drop(s, r, 1);
        }
        /* fall through */
    default:
        ticket_become(s, t, TICKET_FREE);
    }
    journal_commit(s);
}

void tickets_reap(Segment *s) {
    Ticket *t;
    FOR_TICKETS(s, t) {
        if (t->kind != TICKET_FREE && t->kind != TICKET_LOST && ticket_is_orphan(s, t)) {
            ticket_release(s, t);
        } else if (t->kind == TICKET_RESERVATION && LOAD(t->fate) & FATE_ABORTED) {
            reservation_refund(s, t);
            journal_commit(s);
        }
    }
}
