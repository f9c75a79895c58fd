/* Whose turn it is. Waiters stand in line, and what each wants is set aside from later calls.
 * The caller and whoever wakes it ask the same question, `verdict`, so nobody is woken in vain.
 *
 * Nothing is handed over: a woken waiter helps itself from the front, so order survives its death.
 * Those behind it defer for GRACE, which serves waiters in arrival order unless one is stopped. */
#include "engine.h"

typedef struct {
    u64 slots, bytes;
    bool moving; /* one of them has just been told to go */
} Ahead;

static Want want_of(const Ticket *t) {
    return (Want){(TicketKind)t->kind, t->flags, t->slots, t->bytes, t->next_bytes, t->key};
}

static void pass(Ahead *ahead, const Ticket *t, u64 now) {
    ahead->slots += t->slots;
    ahead->bytes += t->bytes;
    ahead->moving |= t->ready_since && now - t->ready_since < GRACE;
}

static bool is_inserting(const Header *h) {
    return h->lists[TICKET_WRITER].first || h->lists[TICKET_RESERVATION].first;
}

static bool has_ended(const Header *h) { return h->closed == CANCELLED || (h->closed && !is_inserting(h)); }

static bool lists_key(const Segment *s, TicketKind kind, i64 key) {
    FOR_LIST(s, t, kind)
        if (t->key == key && !(t->flags & WANT_PEEK))
            return true;
    return false;
}

static bool is_awaited(const Segment *s, i64 key) {
    for (const Peer *peer = s->h->peers; peer < s->h->peers + s->h->peers_used; peer++)
        if (__atomic_load_n(&peer->has_missed, __ATOMIC_ACQUIRE) && peer->missed_key == key &&
            LOAD(peer->owner) & PEER_LIVE && !peer->detached)
            return true;
    return lists_key(s, TICKET_WATCHER, key);
}

static Status writer_verdict(const Segment *s, const Want *want, Ahead ahead) {
    const Header *h = s->h;
    if (h->closed == CANCELLED)
        return ST_CLOSED;
    if (want->flags & WANT_URGENT)
        return ST_OK;
    if (h->incomplete && index_find(s, h->incomplete_index, want->key))
        ahead = (Ahead){0};
    u64 capacity = h->identity.capacity, limit = h->identity.memory_limit;
    if (capacity && want->slots && h->count - h->claimed + h->reserved + ahead.slots >= capacity)
        return ST_WAIT;
    if (limit && want->next_bytes && h->nbytes - h->claimed_bytes + ahead.bytes + want->next_bytes > limit)
        return ST_WAIT;
    return ahead.moving ? ST_DEFER : ST_OK;
}

static Status reader_verdict(const Header *h, const Want *want, Ahead ahead) {
    Status go = ahead.moving ? ST_DEFER : ST_OK;
    if (h->count >= ahead.slots + want->slots)
        return go;
    bool takes_rest = want->flags & WANT_UP_TO && h->count;
    if (has_ended(h))
        return takes_rest || h->count >= want->slots ? go : ST_END;
    if (!h->lists[TICKET_LOST].first || h->count >= want->slots)
        return ST_WAIT;
    /* With no producer left, a short batch drains the queue before the failure is reported. */
    return takes_rest && !h->lists[TICKET_PRODUCER].first && !is_inserting(h) ? go : ST_LOST;
}

static Status watcher_verdict(const Segment *s, i64 key) {
    const Header *h = s->h;
    if (is_map(s) ? index_find(s, h->complete_index, key) != NULL : h->count > (u64)key)
        return ST_OK;
    /* Inserts of other keys may be waiting for this very reader to move on. */
    if (has_ended(h) ||
        (h->closed && is_map(s) && !lists_key(s, TICKET_WRITER, key) && !lists_key(s, TICKET_RESERVATION, key)))
        return ST_END;
    return h->lists[TICKET_LOST].first ? ST_LOST : ST_WAIT;
}

static inline Status verdict(const Segment *s, const Want *want, Ahead ahead) {
    return want->kind == TICKET_WRITER   ? writer_verdict(s, want, ahead)
           : want->kind == TICKET_READER ? reader_verdict(s->h, want, ahead)
                                         : watcher_verdict(s, want->key);
}

static Ahead ahead_of(const Segment *s, const Ticket *place, TicketKind kind) {
    const Header *h = s->h;
    Ahead ahead = {0};
    if (kind == TICKET_WATCHER || h->lists[kind].first == (place ? OFFSET(s, place) : 0))
        return ahead;
    u64 now = os_coarse_now();
    FOR_LIST(s, t, kind) {
        if (t == place)
            return ahead;
        pass(&ahead, t, now);
    }
    /* A running newcomer that waited for every sleeper would cost a context switch per element. */
    ahead.moving &= kind == TICKET_READER && (h->claimed || h->closed);
    return ahead;
}

static void hurry_writers_of(Segment *s, i64 key) {
    FOR_LIST(s, t, TICKET_WRITER)
        if (t->key == key && !(t->flags & WANT_URGENT)) {
            SET(s, t->flags, t->flags | WANT_URGENT);
            journal_commit(s);
        }
}

static Status join_line(Segment *s, Call *call, const Want *want) {
    Status status = ticket_ensure(s);
    if (status)
        return status;
    Ticket *t = call->place = ticket_new(s, want->kind, 0);
    SET(s, t->flags, want->flags);
    SET(s, t->key, want->key);
    SET(s, t->since, os_now());
    SET(s, t->bell, OFFSET(s, call->bell ? call->bell : t));
    t->ready_since = 0;
    while (sem_trywait(&t->semaphore) == 0) {
    }
    return ST_OK;
}

/* Says whether the call may go now. If not, it is in line afterwards, provided it asked to join. */
Status wait_turn(Segment *s, Call *call, const Want *want) {
    Status status = verdict(s, want, ahead_of(s, call->place, want->kind));
    if (status != ST_WAIT && status != ST_DEFER)
        return status;
    if (is_map(s) && want->kind == TICKET_WRITER &&
        ((call->place && call->place->flags & WANT_URGENT) || is_awaited(s, want->key)))
        return ST_OK;
    if (is_map(s) && want->kind == TICKET_WATCHER && !(want->flags & WANT_PEEK))
        hurry_writers_of(s, want->key);
    if (!call->place && (call->join || status == ST_DEFER)) {
        Status failure = join_line(s, call, want);
        if (failure)
            return failure;
    }
    Ticket *t = call->place;
    if (t) {
        SET(s, t->slots, want->slots);
        SET(s, t->bytes, want->bytes);
        SET(s, t->next_bytes, want->next_bytes);
        STORE(t->rung, 0);
        if (status == ST_WAIT)
            t->ready_since = 0;
    }
    return status;
}

static void release_claim(Segment *s) {
    if (s->h->claimed) {
        SET(s, s->h->claimed, 0);
        SET(s, s->h->claimed_bytes, 0);
    }
}

void wait_end(Segment *s, Ticket *t) {
    Header *h = s->h;
    u64 now = os_now();
    if (now > t->since)
        ADD(s, *(t->kind == TICKET_WRITER ? &h->writers_blocked : &h->readers_blocked), now - t->since);
    if (h->lists[TICKET_READER].first == OFFSET(s, t))
        release_claim(s);
    ticket_become(s, t, TICKET_FREE);
}

void wait_leave(Segment *s, Call *call) {
    if (call->place)
        wait_end(s, call->place);
    call->place = NULL;
}

/* Whoever holds the lock claims for the first reader, which so sleeps until its batch is whole. */
static void extend_claim(Segment *s) {
    Header *h = s->h;
    const Ticket *first = follow(s, h->lists[TICKET_READER].first);
    if (!first || !(first->flags & WANT_BATCH))
        return;
    u64 claimed = h->claimed, bytes = h->claimed_bytes;
    for (; claimed < MIN(first->slots, h->count); claimed++)
        bytes += ring_at(s, claimed)->cost;
    if (has_ended(h)) {
        release_claim(s);
    } else if (claimed > h->claimed) {
        SET(s, h->claimed, claimed);
        SET(s, h->claimed_bytes, bytes);
    }
    journal_commit(s);
}

static void ring(Segment *s, Ticket *t) {
    if (LOAD(t->rung))
        return;
    STORE(t->rung, 1);
    Ticket *bell = AT(s, t->bell);
    if (s->bell_count < sizeof s->bells / sizeof *s->bells)
        s->bells[s->bell_count++] = bell;
    else
        sem_post(&bell->semaphore);
}

static void wake_line(Segment *s, TicketKind kind) {
    const Header *h = s->h;
    /* Usually nobody behind a blocked waiter can go either. */
    bool look_further = kind == TICKET_WRITER ? is_map(s) : h->closed || h->lists[TICKET_LOST].first;
    Ahead ahead = {0};
    u64 now = 0;
    FOR_LIST(s, t, kind) {
        Want want = want_of(t);
        Status status = verdict(s, &want, ahead);
        if (status == ST_WAIT && !look_further)
            return;
        now = now ? now : os_coarse_now();
        if (status != ST_WAIT && !t->ready_since)
            t->ready_since = now;
        if (status != ST_WAIT && status != ST_DEFER)
            ring(s, t);
        pass(&ahead, t, now);
    }
}

/* Runs at the end of every visit. */
void wait_settle(Segment *s) {
    const Header *h = s->h;
    if (h->lists[TICKET_READER].first) {
        extend_claim(s);
        wake_line(s, TICKET_READER);
    }
    if (h->lists[TICKET_WRITER].first)
        wake_line(s, TICKET_WRITER);
    bool concerns_all = h->closed || h->lists[TICKET_LOST].first;
    if (concerns_all || s->added)
        FOR_LIST(s, t, TICKET_WATCHER)
            if ((concerns_all || !is_map(s) || t->key == s->added_key) && watcher_verdict(s, t->key) != ST_WAIT)
                ring(s, t);
    s->added = false;
}

void wait_ring_all(Segment *s, u64 owner) {
    Ticket *t;
    /* With the sleeper's fence: we see its ticket, or it sees why we ring. */
    atomic_thread_fence(memory_order_seq_cst);
    FOR_TICKETS(s, t)
        if (t->kind != TICKET_FREE && (t->kind <= TICKET_WATCHER || t->kind == TICKET_BELL) &&
            (!owner || t->owner == owner)) {
            STORE(t->rung, 1);
            sem_post(&t->semaphore);
        }
}
