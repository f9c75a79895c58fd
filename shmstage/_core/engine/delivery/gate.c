/* The fast path as a critical section sees it. Each critical section pauses both sides, adds what they have done to the
 * ledger, and at its end sets their terms anew. The elements themselves are in the ring all along, so that takes the
 * same time however many pass. */
#include "delivery.h"

#define NO_LIMIT (INT64_MAX / 2)
enum {
    FIRST_STREAK = 8, /* reads that one size suits, after which a handle builds a fast path. It doubles each time... */
    DOUBLINGS = 7,    /* ...so that mixed traffic does not keep building and removing it */
    TOO_MANY_BYPASSES = 4 * BYPASS,
    LONGEST_WAIT_QUEUE = 128, /* with more waiters than this on one side, the fast path stays shut */
};

u64 fast_path_holder(const Segment *s) {
    for (SideKind side = SIDE_PUT; fast_path_size(s) && side <= SIDE_GET; side++) {
        u64 state = LOAD(s->extension->sides[side].lock);
        if (state > SIDE_FREE)
            return state;
    }
    return 0;
}

static bool pause_side(Segment *s, Side *side, unsigned spins, bool probes) {
    for (;; os_relax()) {
        u64 state = LOAD(side->lock);
        if (state < SIDE_FREE)
            return true;
        bool is_vacant = state == SIDE_FREE || (probes && (state == s->me || !peer_is_alive(s, state)));
        if (is_vacant && atomic_compare_exchange_strong(&side->lock, &state, SIDE_PAUSED)) {
            CRASH_POINT();
            return true;
        }
        if (!spins--)
            return false;
    }
}

bool fast_path_pause(Segment *s, unsigned spins, bool probes) {
    if (!fast_path_size(s))
        return true;
    bool has_puts = pause_side(s, &s->extension->sides[SIDE_PUT], spins, probes);
    return pause_side(s, &s->extension->sides[SIDE_GET], spins, probes) && has_puts;
}

/* What a side has done since it was last counted. */
static Progress count_side(Segment *s, SideKind side) {
    Progress made = fast_path_progress(s, side), *counted = &s->extension->counted[side];
    Progress more = {made.elements - counted->elements, made.bytes - counted->bytes};
    if (more.elements) {
        SET(s, counted->elements, made.elements);
        SET(s, counted->bytes, made.bytes);
    }
    return more;
}

/* The reader has died, so the element goes back. A reference that is damaged is left for the checker. */
static void finish_lease(Segment *s) {
    Side *side = &s->extension->sides[SIDE_GET];
    if (slab_of(s, side->acked, SLAB_LIMIT) == SLAB_LIMIT || side->acked > LOAD(s->h->extent) - sizeof(Ticket))
        return;
    Ticket *t = AT(s, side->acked);
    SET(s, t->record, side->leased_record);
    SET(s, t->outcome, OUTCOME_ABANDONED);
    SET(s, side->acked, 0);
    STORE(s->h->needs_cleanup, 1);
}

void fast_path_count(Segment *s) {
    if (!fast_path_size(s))
        return;
    MAY_COMMIT(s);
    Header *h = s->h;
    Progress in = count_side(s, SIDE_PUT), out = count_side(s, SIDE_GET);
    if (!in.elements && !out.elements)
        return;
    if (fast_path_lease_is_unfinished(s))
        finish_lease(s);
    ADD(s, h->count, in.elements - out.elements);
    ADD(s, h->nbytes, in.bytes - out.bytes);
    ADD(s, h->total_in, in.elements);
    ADD(s, h->total_out, out.elements);
    ADD(s, s->extension->oldest_spare, in.elements);
    ADD(s, s->extension->spares, out.elements - in.elements);
    journal_commit(s);
}

void fast_path_release_acked(Segment *s) {
    Ticket *t = fast_path_size(s) ? follow(s, fast_path_acked(s)) : NULL;
    if (!t)
        return;
    MAY_COMMIT(s);
    SET(s, s->extension->sides[SIDE_GET].acked, 0);
    SET(s, t->outcome, OUTCOME_ACKED | OUTCOME_ABANDONED);
    journal_commit(s);
    ticket_release(s, t);
    /* Puts that find no spare take the lock, so no lease would find a ticket on the fast path, and none would add a
     * spare. */
    if (!s->extension->spares && !s->h->closed) {
        journal_commit(s);
        free_list_add(s); /* for this critical section, which may be a put */
        free_list_add(s);
    }
}

void fast_path_note_insert(Segment *s, u64 size) {
    if (!fast_path_takes(s, size))
        fast_path_note_bypass(s);
}

void fast_path_note_take(Segment *s, u64 size) {
    fast_path_note_insert(s, size);
    u64 largest = MAX(size, s->traffic.size);
    bool goes_on = s->traffic.streak && (size == s->traffic.size || fast_path_may_round_to(s, largest));
    s->traffic.streak = size && !fast_path_size(s) ? 1 + (goes_on ? s->traffic.streak : 0) : 0;
    s->traffic.varies = goes_on && (s->traffic.varies || size != s->traffic.size);
    s->traffic.size = goes_on ? largest : size;
}

void fast_path_review(Segment *s) {
    if (s->traffic.bypasses >= TOO_MANY_BYPASSES) {
        s->traffic.bypasses = 0;
        free_list_remove(s);
    } else if (s->traffic.streak >= (u64)FIRST_STREAK << s->traffic.builds) {
        s->traffic.streak = s->traffic.bypasses = 0;
        s->traffic.builds = MIN(s->traffic.builds + 1, DOUBLINGS);
        u64 size = s->traffic.size,
            roomy = MIN(round_up(size + size / 4, LINE), SMALL_RECORD); /* for those yet unseen */
        if (EXTENDED(s, features) & FEATURE_FAST_PATH && !fast_path_size(s))
            free_list_create(s, s->traffic.varies && fast_path_may_round_to(s, roomy) ? roomy : size);
    }
}

/* Adds up what the waiters of one side want. It fails if there are too many of them. */
static bool add_up(const Segment *s, TicketKind kind, Progress *wanted) {
    unsigned waiters = 0;
    FOR_LIST(s, t, kind) {
        if (++waiters > LONGEST_WAIT_QUEUE)
            return false;
        wanted->elements += MIN(t->elements, NO_LIMIT / LONGEST_WAIT_QUEUE);
        wanted->bytes += MIN(t->bytes, NO_LIMIT / LONGEST_WAIT_QUEUE);
    }
    return true;
}

static i64 left_of(u64 limit, u64 taken) { return limit ? (i64)(MIN(limit, NO_LIMIT) - taken) : NO_LIMIT; }

/* How much further a side may get ahead of the other, and where its next element is. */
typedef struct {
    bool is_open;
    i64 until_wait, until_fallback, bytes;
    u64 serial, spare;
} Terms;

static void resume_side(Segment *s, SideKind kind, Terms terms) {
    Side *side = &s->extension->sides[kind];
    Progress own = s->extension->counted[kind], other = s->extension->counted[!kind];
    side->seen = other;
    side->lead_to_wait = (i64)(own.elements - other.elements) + terms.until_wait;
    side->lead_to_fallback = (i64)(own.elements - other.elements) + terms.until_fallback;
    side->byte_lead = (i64)(own.bytes - other.bytes) + terms.bytes;
    side->first_serial = terms.serial - own.elements;
    side->first_spare = terms.spare - own.elements;
    CRASH_POINT();
    STORE(side->lock, terms.is_open ? SIDE_FREE : SIDE_SHUT);
}

/* The waiters' share is set aside, as it is from any newcomer. A side opens only if those who wait for it have their
 * whole share already, and so have been woken or are about to be. */
void fast_path_resume(Segment *s) {
    if (!fast_path_size(s))
        return;
    const Header *h = s->h;
    const Extension *x = s->extension;
    Progress writers = {0}, readers = {0};
    bool is_usual = !h->closed && add_up(s, TICKET_WRITER, &writers) && add_up(s, TICKET_READER, &readers);
    i64 room = left_of(h->identity.capacity, h->count - h->claimed + h->reserved + writers.elements);
    i64 bytes = left_of(h->identity.memory_limit, h->nbytes - h->claimed_bytes + writers.bytes);
    i64 ready = (i64)(h->count - readers.elements);
    resume_side(s, SIDE_PUT,
                (Terms){.is_open = is_usual && ready >= 0 && !ticket_exists(s, TICKET_WATCHER),
                        .until_wait = room,
                        .until_fallback = (i64)MIN(x->spares, h->ring_size - ring_cells_needed(s)),
                        .bytes = bytes,
                        .serial = h->total_in,
                        .spare = x->oldest_spare});
    resume_side(s, SIDE_GET,
                (Terms){.is_open = is_usual && !h->claimed && !x->disordered &&
                                   (!writers.elements || (room >= 0 && bytes >= 0)),
                        .until_wait = ready,
                        .until_fallback = (i64)(MIN(FREE_LIST_CELLS, FREE_LIST_BYTES / x->fast_path_size) - x->spares),
                        .serial = h->total_in - h->count,
                        .spare = x->oldest_spare + x->spares});
}
