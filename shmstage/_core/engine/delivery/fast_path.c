/* The fast path: a put or a get under its own side's lock alone, so that writers and readers share as few cache lines
 * as they can. A put moves a record from the free list to the end of the ring, and a get moves one from its front to
 * the free list. An acknowledgement leaves its ticket on the fast path, and the next lease swaps that ticket's record
 * for its own.
 *
 * Until its one committing store, a call writes only what nothing refers to yet. So it needs no journal. Nor does it
 * wake anyone: gate.c keeps a side shut while one of its calls could end a wait. tools/model checks this protocol. */
#include "delivery.h"

#include <string.h>

enum { SIDE_SPINS = 200 }; /* a few critical sections' time */

static inline Progress progress_of(const Side *side) {
    for (;;) {
        u64 elements = LOAD(side->elements), bytes = LOAD(side->bytes[elements % 2]);
        if (LOAD(side->elements) == elements) /* or else those bytes may be of a call that never commits */
            return (Progress){elements, bytes};
    }
}

Progress fast_path_progress(const Segment *s, SideKind side) {
    return s->extension ? progress_of(&s->extension->sides[side]) : (Progress){0};
}

static inline bool enter(Segment *s, Side *own) {
    for (unsigned spins = SIDE_SPINS; spins; spins--, os_relax()) {
        u64 state = atomic_load_explicit(&own->lock, memory_order_relaxed);
        if (state == SIDE_SHUT || LOAD(s->h->needs_cleanup))
            return false;
        if (state == SIDE_FREE && atomic_compare_exchange_strong_explicit(&own->lock, &state, s->me,
                                                                          memory_order_acquire, memory_order_relaxed)) {
            CRASH_POINT();
            return true;
        }
    }
    return false;
}

static inline Status leave(Side *own, Status status) {
    STORE(own->lock, SIDE_FREE);
    CRASH_POINT();
    return status;
}

/* Whether the call that follows `made` may go, as far as we have seen. A get has no `cost` that could hold it up. */
static inline Status judge(const Side *own, Progress made, u64 cost) {
    i64 lead = (i64)(made.elements - own->seen.elements);
    if (lead >= own->lead_to_wait || (cost && (i64)(made.bytes + cost - own->seen.bytes) > own->byte_lead))
        return ST_WAIT;
    return lead >= own->lead_to_fallback ? ST_FALLBACK : ST_OK;
}

/* It reads the other side's cache line only when what it saw last is not enough. */
static inline Status ask(Segment *s, SideKind side, Progress made, u64 cost) {
    Side *own = &s->extension->sides[side];
    if (judge(own, made, cost) == ST_OK)
        return ST_OK;
    own->seen = progress_of(&s->extension->sides[!side]);
    CRASH_POINT();
    s->detail = own->seen.elements + (side == SIDE_PUT ? LOAD(s->h->shown.total_out) : LOAD(s->h->shown.total_in));
    return judge(own, made, cost);
}

static inline Status commit(Segment *s, Side *own, Progress made, u64 cost) {
    CRASH_POINT();
    STORE(own->bytes[(made.elements + 1) % 2], made.bytes + cost);
    CRASH_POINT();
    STORE(own->elements, made.elements + 1);
    CRASH_POINT();
    s->traffic.bypasses -= s->traffic.bypasses > 0;
    return ST_OK;
}

static inline bool knows_of_next(const Side *own, Progress made) {
    return judge(own, (Progress){.elements = made.elements + 1}, 0) == ST_OK;
}

Status fast_path_put(Segment *s, void *insert) {
    const Insert *in = insert;
    Side *own = &s->extension->sides[SIDE_PUT];
    if (!fast_path_takes(s, in->size) || !enter(s, own))
        return ST_FALLBACK;
    Progress made = progress_of(own);
    /* The fast path may have been built anew while we waited to enter. */
    Status status = fast_path_takes(s, in->size) ? ask(s, SIDE_PUT, made, in->arrival.cost) : ST_FALLBACK;
    if (status)
        return leave(own, s->drops_oldest ? ST_FALLBACK : status);
    u64 position = own->first_spare + made.elements;
    Record *r = AT(s, *free_list_cell(s, position));
    r->cost = in->arrival.cost;
    r->serial = own->first_serial + made.elements;
    in->fill(r, in->source);
    *ring_cell_of_serial(s, r->serial) = OFFSET(s, r);
    if (knows_of_next(own, made))
        prefetch_block(AT(s, *free_list_cell(s, position + 1)), in->size);
    return leave(own, commit(s, own, made, r->cost));
}

/* Payloads lie in the order of their fields. */
static inline u64 bytes_in_use(const Segment *s, const Record *r) {
    u64 end = 0;
    Field *f;
    FOR_FIELDS(s, f, r)
        end = f->offset + f->nbytes;
    return MIN(round_up(end, LINE), r->size);
}

static inline void prefetch_next(Segment *s, const Side *own, Progress made) {
    if (knows_of_next(own, made))
        for (u64 line = 0; line < MIN(fast_path_size(s), 4 * LINE); line += LINE)
            __builtin_prefetch(AT(s, *ring_cell_of_serial(s, own->first_serial + made.elements + 1) + line));
}

static inline bool can_be_spare(const Segment *s, const Record *r) {
    return r->size == fast_path_size(s) && r->holders == ONE_HOLDER;
}

Status fast_path_get(Segment *s, void *argument) {
    Read *read = argument;
    Side *own = &s->extension->sides[SIDE_GET];
    if (!enter(s, own))
        return ST_FALLBACK;
    Progress made = progress_of(own);
    Status status = ask(s, SIDE_GET, made, 0);
    if (status)
        return leave(own, status);
    u64 serial = own->first_serial + made.elements, size = fast_path_size(s);
    Record *r = read->selection.first = AT(s, *ring_cell_of_serial(s, serial));
    if (!can_be_spare(s, r) || !read->accept(s, read))
        return leave(own, ST_FALLBACK);
    read->record = memcpy(read->buffer, r, size <= 4 * LINE ? size : bytes_in_use(s, r));
    read->selection.count = 1;
    read->hold = NULL;
    read->refused = false;
    read->removed = true;
    read->clears = s->extension->clears;
    *free_list_cell(s, own->first_spare + made.elements) = OFFSET(s, r);
    prefetch_next(s, own, made);
    return leave(own, commit(s, own, made, r->cost));
}

/* The ticket changes only after the commit. If we die in between, fast_path_count finishes that. */
Status fast_path_lease(Segment *s, void *argument) {
    Read *read = argument;
    Side *own = &s->extension->sides[SIDE_GET];
    if (!LOAD(own->acked) || !enter(s, own))
        return ST_FALLBACK;
    Progress made = progress_of(own);
    Ticket *t = follow(s, LOAD(own->acked));
    Status status = t ? ask(s, SIDE_GET, made, 0) : ST_FALLBACK;
    if (status)
        return leave(own, status);
    Record *r = read->selection.first = AT(s, *ring_cell_of_serial(s, own->first_serial + made.elements));
    if (!read->accept(s, read))
        return leave(own, ST_FALLBACK);
    read->record = r;
    read->selection.count = 1;
    read->hold = t;
    read->refused = false;
    read->removed = read->is_shared = true;
    read->attempt = lease_count_attempt(r);
    *free_list_cell(s, own->first_spare + made.elements) = t->record;
    own->leased_record = OFFSET(s, r);
    STORE(own->leased_at, made.elements + 1);
    prefetch_next(s, own, made);
    commit(s, own, made, r->cost);
    t->record = OFFSET(s, r);
    CRASH_POINT();
    t->owner = s->me;
    t->since = os_coarse_now();
    CRASH_POINT();
    STORE(own->acked, 0);
    CRASH_POINT();
    return leave(own, ST_OK);
}

bool fast_path_ack(Segment *s, Ticket *t) {
    Side *own = &s->extension->sides[SIDE_GET];
    if (!fast_path_size(s) || !enter(s, own))
        return false;
    bool is_known = s->extension->features & FEATURE_MARKS; /* releases that would misread `acked` refuse those */
    if (!is_known || LOAD(own->acked) || t->flags & WANT_BATCH || LOAD(t->outcome) != OUTCOME_HELD ||
        !can_be_spare(s, AT(s, t->record))) {
        leave(own, ST_FALLBACK);
        fast_path_note_bypass(s);
        return false;
    }
    STORE(own->leased_at, 0);
    CRASH_POINT();
    STORE(own->acked, OFFSET(s, t));
    CRASH_POINT();
    return leave(own, ST_OK) == ST_OK;
}

bool fast_path_lease_is_unfinished(const Segment *s) {
    const Side *side = &s->extension->sides[SIDE_GET];
    u64 leased_at = LOAD(side->acked) ? LOAD(side->leased_at) : 0;
    return leased_at && leased_at == LOAD(side->elements);
}

u64 fast_path_acked(const Segment *s) {
    return s->extension && !fast_path_lease_is_unfinished(s) ? LOAD(s->extension->sides[SIDE_GET].acked) : 0;
}
