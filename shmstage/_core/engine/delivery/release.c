/* Releasing tickets. The same code runs whether the owner is done with one, has abandoned it or has died. */
#include "delivery.h"

void reservation_refund(Segment *s, Ticket *t) {
    reservations_remove(s, t);
    SUBTRACT(s, s->h->reserved, t->elements);
    SUBTRACT(s, s->h->nbytes, t->bytes);
    ticket_become(s, t, TICKET_VIEW);
}

static bool is_still_pinned(Segment *s, const Ticket *t) {
    u64 outcome = LOAD(t->outcome);
    if (!(outcome & OUTCOME_LENT))
        return outcome & OUTCOME_PINNED;
    if (t->owner != s->lender && !os_byte_is_locked(s->fd, LENDING_BYTE(t->owner)))
        return false;
    s->lender = t->owner;
    return true;
}

void tickets_recall(Segment *s) {
    if (s->lender && !os_byte_is_locked(s->fd, LENDING_BYTE(s->lender))) {
        s->lender = 0;
        atomic_exchange(&s->h->needs_cleanup, 1);
    }
}

static void release_view(Segment *s, Ticket *t) {
    if (is_still_pinned(s, t)) {
        STORE(t->outcome, LOAD(t->outcome) | OUTCOME_ABANDONED); /* so that each cleanup tries again */
        return;
    }
    record_drop(s, AT(s, t->record), ticket_holders(t));
    ticket_become(s, t, TICKET_FREE);
}

/* One record a transaction, because a batch may have any number. */
static void release_batch(Segment *s, Ticket *t) {
    for (Record *r; (r = follow(s, t->record)); journal_commit(s)) {
        SET(s, t->record, r->next_in_batch);
        record_drop(s, r, ONE_HOLDER);
    }
    ticket_become(s, t, TICKET_FREE);
}

void ticket_release(Segment *s, Ticket *t) {
    MAY_COMMIT(s);
    if (t->kind == TICKET_LEASE)
        lease_settle(s, t, LOAD(t->outcome) & OUTCOME_ACKED);
    switch (t->kind) {
    case TICKET_WRITER:
    case TICKET_READER:
    case TICKET_WATCHER:
        wait_queue_remove(s, t);
        break;
    case TICKET_PRODUCER:
    case TICKET_CONSUMER:
        participant_end(s, t, "", 0);
        break;
    case TICKET_SUBSCRIPTION:
        subscription_end(s, t);
        break;
    case TICKET_DISCARD:
        discard_end(s, t);
        break;
    case TICKET_RESERVATION:
        reservation_refund(s, t);
        release_view(s, t);
        break;
    case TICKET_VIEW:
    case TICKET_PEEK:
        release_view(s, t);
        break;
    case TICKET_BATCH:
        release_batch(s, t);
        break;
    default:
        ticket_become(s, t, TICKET_FREE);
    }
    journal_commit(s);
}

/* A peer can be found dead in the middle of a cleanup, which has then passed its waiters as alive. They must not
 * outlast their notifier, whose slab may be freed. */
static void release_waiters_of(Segment *s, const Ticket *notifier) {
    for (TicketKind kind = TICKET_WRITER; kind <= TICKET_WATCHER; kind++)
        for (Ticket *t = ticket_first(s, kind), *next; t; t = next) {
            next = follow(s, t->next);
            if (t->notifier == OFFSET(s, notifier))
                ticket_release(s, t);
        }
}

void tickets_clean_up(Segment *s) {
    MAY_COMMIT(s);
    Ticket *t;
    FOR_TICKETS(s, t) {
        if (t->kind != TICKET_FREE && !kind_outlasts_owner(t->kind) && ticket_is_orphan(s, t)) {
            if (t->kind == TICKET_NOTIFIER && t->late_slab)
                release_waiters_of(s, t);
            ticket_release(s, t);
        } else if (t->kind == TICKET_RESERVATION && LOAD(t->outcome) & OUTCOME_ABORTED) {
            reservation_refund(s, t);
            journal_commit(s);
        } else if (t->kind == TICKET_LEASE && LOAD(t->outcome) & (OUTCOME_ABORTED | OUTCOME_ACKED)) {
            lease_settle(s, t, LOAD(t->outcome) & OUTCOME_ACKED);
            journal_commit(s);
        }
    }
}
