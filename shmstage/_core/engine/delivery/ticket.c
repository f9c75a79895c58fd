/* A ticket's kind, list and outcome. */
#include "delivery.h"

static void unlist(Segment *s, Ticket *t) {
    List *list = ticket_list(s, t->kind);
    SET(s, *(t->prev ? &((Ticket *)AT(s, t->prev))->next : &list->first), t->next);
    SET(s, *(t->next ? &((Ticket *)AT(s, t->next))->prev : &list->last), t->prev);
}

static void enlist(Segment *s, Ticket *t) {
    List *list = ticket_list(s, t->kind);
    SET(s, t->next, 0);
    SET(s, t->prev, list->last);
    SET(s, *(list->last ? &((Ticket *)AT(s, list->last))->next : &list->first), OFFSET(s, t));
    SET(s, list->last, OFFSET(s, t));
}

void ticket_become(Segment *s, Ticket *t, TicketKind kind) {
    if (t->kind != TICKET_FREE && ticket_list(s, t->kind))
        unlist(s, t);
    SET(s, t->kind, kind);
    if (kind == TICKET_FREE)
        slab_give_back(s, t);
    else if (ticket_list(s, kind))
        enlist(s, t);
}

Ticket *ticket_new(Segment *s, TicketKind kind, u64 record) {
    Ticket *t = slab_take(s);
    SET(s, t->owner, s->me);
    SET(s, t->record, record);
    if (t->outcome != OUTCOME_HELD)
        SET(s, t->outcome, OUTCOME_HELD);
    ticket_become(s, t, kind);
    return t;
}

/* A batch was copied out. A single element may still have views, which a peek protects from its next reader. */
void ticket_hand_back(Segment *s, Ticket *t, bool is_batch) {
    if (is_batch)
        SET(s, t->record, 0);
    else
        ADD(s, ((Record *)AT(s, t->record))->holders, ONE_PEEKER);
    ticket_become(s, t, is_batch ? TICKET_BATCH : TICKET_PEEK);
}

/* Outcomes add up. A reservation that is pinned and then aborted gives back its room, and keeps its record. */
void ticket_decide(Segment *s, Ticket *t, u64 outcome) {
    STORE(t->outcome, LOAD(t->outcome) | outcome);
    CRASH_POINT();
    atomic_exchange(&s->h->needs_cleanup, 1);
}

void ticket_pin(Ticket *t, bool is_lent) {
    u64 outcome = LOAD(t->outcome);
    if (!is_lent)
        STORE(t->outcome, (outcome | OUTCOME_PINNED) & ~(u64)OUTCOME_LENT);
    else if (!(outcome & OUTCOME_PINNED))
        STORE(t->outcome, outcome | OUTCOME_PINNED | OUTCOME_LENT);
    CRASH_POINT();
}

bool ticket_is_orphan(const Segment *s, const Ticket *t) {
    const Peer *peer = peer_of(s, t->owner);
    return LOAD(t->outcome) & OUTCOME_ABANDONED || LOAD(peer->owner) != t->owner ||
           (t->kind == TICKET_DISCARD && peer->detached);
}

/* A waiter in another time namespace goes by a clock that we cannot read, so it is taken to be there. */
bool ticket_is_absent(const Segment *s, const Ticket *t, u64 now) {
    const Ticket *notifier = AT(s, t->notifier);
    return notifier->looked_at + LAPSE < now && notifier->clock == s->clock;
}
