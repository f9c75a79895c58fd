/* The supply of tickets. Slabs double in size, and the late ones are freed again, last first. */
#include "delivery.h"

#include <fcntl.h>
#include <string.h>

enum { SPARE_TICKETS = 16, KEPT_TICKETS = FIRST_SLAB_TICKETS * ((1 << KEPT_SLABS) - 1) };

static u64 slab_count(const Segment *s) { return __atomic_load_n(&s->h->slab_count, __ATOMIC_ACQUIRE); }

/* Peers that read tickets without the lock go by `slab_count`, and must never meet a slab that is then rolled back. */
void ticket_count_slab(Segment *s) {
    Header *h = s->h;
    if (h->slab_count < SLAB_LIMIT && h->slabs[h->slab_count])
        __atomic_store_n(&h->slab_count, h->slab_count + 1, __ATOMIC_RELEASE);
}

static u64 *first_free(const Segment *s, u64 late_slab) {
    return late_slab ? &s->extension->late_slabs[late_slab].first : &s->h->lists[TICKET_FREE].first;
}

static void count_free(Segment *s, u64 late_slab, i64 change) {
    ADD(s, s->h->free_tickets, (u64)change);
    if (late_slab)
        ADD(s, s->extension->late_slabs[late_slab].count, (u64)change);
}

static Status add_slab(Segment *s) {
    Header *h = s->h;
    if (h->slab_count == SLAB_LIMIT)
        return ST_NO_RANGE;
    u64 count = slab_tickets(h->slab_count),
        late_slab = s->extension && h->slab_count >= KEPT_SLABS ? h->slab_count : 0;
    void *slab;
    Status status = heap_alloc(s, LINE + count * sizeof(Ticket), false, &slab);
    if (status)
        return status;
    Ticket *tickets = (Ticket *)((char *)slab + LINE);
    memset(tickets, 0, count * sizeof(Ticket));
    for (u64 i = 0; i < count; i++) {
        sem_init(&tickets[i].semaphore, 1, 0);
        SET_UNJOURNALLED(tickets[i].late_slab, late_slab);
        SET_UNJOURNALLED(tickets[i].next, i + 1 < count ? OFFSET(s, &tickets[i + 1]) : *first_free(s, late_slab));
    }
    SET(s, *first_free(s, late_slab), OFFSET(s, tickets));
    count_free(s, late_slab, (i64)count);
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

static u64 part_tickets(u64 slab) { return slab_tickets(slab) / 64; }
static Ticket *first_ticket(const Segment *s, u64 slab) { return AT(s, s->h->slabs[slab] + LINE); }
static u64 slab_at(u64 index) { return 63 - (u64)__builtin_clzll(index / FIRST_SLAB_TICKETS + 1); }

Ticket *slab_take(Segment *s) {
    u64 late_slab = 0;
    while (!*first_free(s, late_slab))
        late_slab = MAX(late_slab + 1, KEPT_SLABS);
    Ticket *t = AT(s, *first_free(s, late_slab));
    SET(s, *first_free(s, late_slab), t->next);
    count_free(s, late_slab, -1);
    if (late_slab) {
        u64 *unused = &s->extension->unused_parts[late_slab];
        SET(s, *unused, *unused & ~((u64)1 << (u64)(t - first_ticket(s, late_slab)) / part_tickets(late_slab)));
    }
    return t;
}

void slab_give_back(Segment *s, Ticket *t) {
    SET(s, t->next, *first_free(s, t->late_slab));
    SET(s, *first_free(s, t->late_slab), OFFSET(s, t));
    count_free(s, t->late_slab, 1);
}

/* All its tickets are free, and so are enough of the earlier ones that it would not be added again at once. */
static bool is_needless(const Segment *s, u64 slab) {
    u64 count = slab_tickets(slab);
    return s->extension && s->extension->late_slabs[slab].count == count && s->h->free_tickets > count + count / 4;
}

/* The slab is hidden before we ask for scanners. So each of them either is seen, or never sees the slab. */
void slabs_shrink(Segment *s) {
    MAY_COMMIT(s);
    Header *h = s->h;
    for (u64 slab = h->slab_count - 1; is_needless(s, slab); slab--) {
        __atomic_store_n(&h->slab_count, slab, __ATOMIC_RELEASE);
        atomic_thread_fence(memory_order_seq_cst);
        CRASH_POINT();
        if (os_byte_is_locked(s->fd, BYTE_SCANNING)) {
            ticket_count_slab(s);
            return;
        }
        heap_free(s, AT(s, h->slabs[slab]));
        SET(s, h->slabs[slab], 0);
        SET(s, *first_free(s, slab), 0);
        count_free(s, slab, -(i64)slab_tickets(slab));
        journal_commit(s);
    }
}

void slabs_note_unused(Segment *s) {
    MAY_COMMIT(s);
    for (u64 slab = KEPT_SLABS; s->extension && slab < s->h->slab_count; slab++) {
        u64 unused = s->extension->unused_parts[slab], size = part_tickets(slab);
        for (u64 part = 0; part < 64; part++) {
            const Ticket *t = first_ticket(s, slab) + part * size, *end = t + size;
            while (!(unused >> part & 1) && t < end && t->kind == TICKET_FREE)
                t++;
            unused |= (u64)(t == end) << part;
        }
        SET(s, s->extension->unused_parts[slab], unused);
        journal_commit(s);
    }
}

u64 slabs_skip_unused(const Segment *s, u64 index, u64 limit) {
    for (u64 slab; index >= KEPT_TICKETS && index < limit && s->extension &&
                   (slab = slab_at(index)) < MIN(slab_count(s), SLAB_LIMIT);) {
        u64 into = index - (slab_tickets(slab) - FIRST_SLAB_TICKETS), size = part_tickets(slab);
        if (!(__atomic_load_n(&s->extension->unused_parts[slab], __ATOMIC_RELAXED) >> into / size & 1))
            break;
        index += size - into % size;
    }
    return index;
}

u64 slabs_begin_scan(const Segment *s) {
    if (slab_count(s) <= KEPT_SLABS || os_lock_byte(s->fd, BYTE_SCANNING, F_RDLCK))
        return KEPT_TICKETS;
    atomic_thread_fence(memory_order_seq_cst);
    return UINT64_MAX;
}

void slabs_end_scan(const Segment *s, u64 limit) {
    if (limit != KEPT_TICKETS)
        os_lock_byte(s->fd, BYTE_SCANNING, F_UNLCK);
}

u64 slab_of(const Segment *s, u64 offset, u64 slabs) {
    for (u64 slab = 0; slab < MIN(slabs, slab_count(s)); slab++) {
        u64 into = offset - s->h->slabs[slab] - LINE;
        if (into < slab_tickets(slab) * sizeof(Ticket) && into % sizeof(Ticket) == 0)
            return slab;
    }
    return slabs;
}

Ticket *ticket_at(const Segment *s, u64 index) {
    u64 slab = slab_at(index);
    if (slab >= SLAB_LIMIT || slab >= slab_count(s))
        return NULL;
    index -= slab_tickets(slab) - FIRST_SLAB_TICKETS;
    /* A handle that only looks has not checked the segment, so this offset may be damaged. */
    u64 start = s->h->slabs[slab], end = start + LINE + (index + 1) * sizeof(Ticket);
    if (start % LINE || start < sizeof(Header) || end < start || end > MIN(LOAD(s->h->extent), s->range))
        return NULL;
    return (Ticket *)AT(s, end) - 1;
}
