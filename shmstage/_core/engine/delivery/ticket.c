/* A ticket's kind, list and fate. */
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
    if (t->fate != FATE_HELD)
        SET(s, t->fate, FATE_HELD);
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

/* Fates add up. A reservation that is pinned and then aborted gives back its room, and keeps its record. */
void ticket_decide(Segment *s, Ticket *t, u64 fate) {
    STORE(t->fate, LOAD(t->fate) | fate);
    CRASH_POINT();
    atomic_exchange(&s->h->untidy, 1);
}

void ticket_pin(Ticket *t, bool is_lent) {
    u64 fate = LOAD(t->fate);
    if (!is_lent)
        STORE(t->fate, (fate | FATE_PINNED) & ~(u64)FATE_LENT);
    else if (!(fate & FATE_PINNED))
        STORE(t->fate, fate | FATE_PINNED | FATE_LENT);
    CRASH_POINT();
}

bool ticket_is_orphan(const Segment *s, const Ticket *t) {
    const Peer *peer = peer_of(s, t->owner);
    return LOAD(t->fate) & FATE_ABANDONED || LOAD(peer->owner) != t->owner ||
           (t->kind == TICKET_DISCARD && peer->detached);
}

/* A waiter in another time namespace goes by a clock that we cannot read, so it is taken to be there. */
bool ticket_is_absent(const Segment *s, const Ticket *t, u64 now) {
    const Ticket *bell = AT(s, t->bell);
    return bell->looked_at + LAPSE < now && bell->clock == s->clock;
}
