/* The supply of tickets, and their lists. Slabs double in size and are never freed. */
#include "delivery.h"

#include <string.h>

enum { SPARE_TICKETS = 16 };

/* Peers that read tickets without the lock go by `slab_count`, and must never meet a slab that is then rolled back. */
void ticket_count_slab(Segment *s) {
    Header *h = s->h;
    if (h->slab_count < SLAB_LIMIT && h->slabs[h->slab_count])
        __atomic_store_n(&h->slab_count, h->slab_count + 1, __ATOMIC_RELEASE);
}

static Status add_slab(Segment *s) {
    Header *h = s->h;
    if (h->slab_count == SLAB_LIMIT)
        return ST_NO_RANGE;
    u64 count = (u64)FIRST_SLAB_TICKETS << h->slab_count;
    void *slab;
    Status status = heap_alloc(s, LINE + count * sizeof(Ticket), false, &slab);
    if (status)
        return status;
    Ticket *tickets = (Ticket *)((char *)slab + LINE);
    memset(tickets, 0, count * sizeof(Ticket));
    for (u64 i = 0; i < count; i++) {
        sem_init(&tickets[i].semaphore, 1, 0);
        SET_UNJOURNALLED(tickets[i].next, i + 1 < count ? OFFSET(s, &tickets[i + 1]) : h->lists[TICKET_FREE].first);
    }
    SET(s, h->lists[TICKET_FREE].first, OFFSET(s, tickets));
    ADD(s, h->free_tickets, count);
    SET(s, h->slabs[h->slab_count], OFFSET(s, slab));
    journal_commit(s);
    ticket_count_slab(s);
    return ST_OK;
}

/* It adds a slab while some tickets are still free, so that a container can be drained once memory is full. */
Status ticket_ensure(Segment *s) {
    MAY_COMMIT(s);
    if (s->h->free_tickets > SPARE_TICKETS)
        return ST_OK;
    Status status = add_slab(s);
    return s->h->free_tickets ? ST_OK : status;
}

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
    Header *h = s->h;
    if (t->kind != TICKET_FREE && ticket_list(s, t->kind))
        unlist(s, t);
    SET(s, t->kind, kind);
    if (kind == TICKET_FREE) {
        SET(s, t->next, h->lists[TICKET_FREE].first);
        SET(s, h->lists[TICKET_FREE].first, OFFSET(s, t));
        ADD(s, h->free_tickets, 1);
    } else if (ticket_list(s, kind)) {
        enlist(s, t);
    }
}

Ticket *ticket_new(Segment *s, TicketKind kind, u64 record) {
    Header *h = s->h;
    Ticket *t = AT(s, h->lists[TICKET_FREE].first);
    SET(s, h->lists[TICKET_FREE].first, t->next);
    SUBTRACT(s, h->free_tickets, 1);
    SET(s, t->owner, s->me);
    SET(s, t->record, record);
    if (t->fate != FATE_HELD)
        SET(s, t->fate, FATE_HELD);
    ticket_become(s, t, kind);
    return t;
}

/* Fates add up. A reservation that is pinned and then aborted gives back its room, and keeps its record. */
void ticket_decide(Segment *s, Ticket *t, u64 fate) {
    STORE(t->fate, LOAD(t->fate) | fate);
    CRASH_POINT();
    atomic_exchange(&s->h->untidy, 1);
}

bool ticket_is_orphan(const Segment *s, const Ticket *t) {
    return LOAD(t->fate) & FATE_ABANDONED || LOAD(peer_of(s, t->owner)->owner) != t->owner;
}

Ticket *ticket_at(const Segment *s, u64 index) {
    u64 slab = 63 - (u64)__builtin_clzll(index / FIRST_SLAB_TICKETS + 1);
    if (slab >= MIN(__atomic_load_n(&s->h->slab_count, __ATOMIC_ACQUIRE), SLAB_LIMIT))
        return NULL;
    index -= FIRST_SLAB_TICKETS * (((u64)1 << slab) - 1);
    /* A handle that only looks has not checked the segment, so this offset may be damaged. */
    u64 start = s->h->slabs[slab], end = start + LINE + (index + 1) * sizeof(Ticket);
    if (start % LINE || start < sizeof(Header) || end < start || end > MIN(LOAD(s->h->extent), s->range))
        return NULL;
    return (Ticket *)AT(s, end) - 1;
}
