/* The wait queue, and waking. What each waiter wants is set aside from the calls that come after it.
 *
 * Nothing is handed to a sleeper: a woken waiter takes its element or room itself, so its death loses nothing. Those
 * behind it defer for GRACE, which serves waiters in order of arrival unless one has been stopped. After LAPSE,
 * one that cannot run is absent: nothing is set aside for it until it looks again. */
#include "delivery.h"

/* A critical section walks no further into a wait queue than this past those that it wakes. */
enum { DEFERRED_AT_ONCE = 32 };

static Want want_of(const Ticket *t) {
    return (Want){(TicketKind)t->kind, t->flags, t->elements, t->bytes, t->next_bytes, t->key};
}

static void count_ahead(Ahead *ahead, const Ticket *t, u64 now) {
    ahead->elements += t->elements;
    ahead->bytes += t->bytes;
    ahead->is_moving |= t->ready_since && now - t->ready_since < GRACE;
}

/* A call that is not in the wait queue need not let woken waiters go first, since their share is set aside. If it did,
 * every element would cost a context switch. But a reader must if the oldest elements are claimed for a batch, or if
 * the stream is closed, or its batch takes whatever is there, when it could otherwise take the share of those who came
 * first. */
static bool newcomer_defers(const Segment *s, const Want *want) {
    return want->kind == TICKET_READER && (s->h->claimed || s->h->closed || want->flags & WANT_ANY);
}

/* It stops counting once the call must wait anyway, so a long queue costs no more than a short one. */
static Status admission_in_queue(const Segment *s, const Ticket *entry, const Want *want) {
    Ahead ahead = {0};
    const Ticket *t = want->kind == TICKET_WATCHER ? entry : ticket_first(s, want->kind);
    for (u64 now = t == entry ? 0 : os_coarse_now(); t != entry; t = follow(s, t->next)) {
        if (admission(s, want, ahead) == ST_WAIT)
            return ST_WAIT;
        if (!ticket_is_absent(s, t, now))
            count_ahead(&ahead, t, now);
    }
    ahead.is_moving = ahead.is_moving && (entry || newcomer_defers(s, want));
    return admission(s, want, ahead);
}

/* Posting a semaphore is a system call, so it waits until the lock is free if there is room to remember it. A late slab
 * might be gone by then. */
static void wake(Segment *s, Ticket *t) {
    if (LOAD(t->woken))
        return;
    STORE(t->woken, 1);
    Ticket *notifier = AT(s, t->notifier);
    if (s->notifier_count < sizeof s->notifiers / sizeof *s->notifiers && !notifier->late_slab)
        s->notifiers[s->notifier_count++] = notifier;
    else
        sem_post(&notifier->semaphore);
}

void wait_queue_hurry_writers(Segment *s, i64 key) {
    FOR_LIST(s, t, TICKET_WRITER)
        if (t->key == key) {
            SET(s, t->flags, t->flags | WANT_URGENT);
            journal_commit(s);
            wake(s, t);
        }
}

void wait_queue_wake_subscribers(Segment *s, const Ticket *subscription) {
    FOR_LIST(s, t, TICKET_WATCHER)
        if (t->subscription == OFFSET(s, subscription))
            wake(s, t);
}

static void show_presence(Segment *s, const Ticket *entry) {
    Ticket *notifier = AT(s, entry->notifier);
    SET_UNJOURNALLED(notifier->clock, s->clock);
    SET_UNJOURNALLED(notifier->looked_at, os_now());
}

static bool is_urgent(const Segment *s, const Call *call, const Want *want) {
    return want->kind == TICKET_WRITER &&
           ((call->entry && call->entry->flags & WANT_URGENT) || key_is_awaited(s, want->key_or_position));
}

static Status join(Segment *s, Call *call, const Want *want) {
    Status status = ticket_ensure(s);
    if (status)
        return status;
    Ticket *t = call->entry = ticket_new(s, want->kind, 0);
    SET(s, t->flags, want->flags);
    SET(s, t->key, want->key_or_position);
    SET(s, t->since, os_now());
    SET(s, t->notifier, OFFSET(s, call->notifier ? call->notifier : t));
    SET_UNJOURNALLED(t->ready_since, 0);
    show_presence(s, t);
    while (sem_trywait(&t->semaphore) == 0) { /* posts that were meant for its last user */
    }
    return ST_OK;
}

static void update_entry(Segment *s, Ticket *t, const Want *want, Status status) {
    SET(s, t->elements, want->elements);
    SET(s, t->bytes, want->bytes);
    SET(s, t->next_bytes, want->next_bytes);
    if (t->key != want->key_or_position) /* another thread has moved its subscription on */
        SET(s, t->key, want->key_or_position);
    STORE(t->woken, 0);
    if (status == ST_WAIT)
        SET_UNJOURNALLED(t->ready_since, 0);
}

Status wait_queue_ask(Segment *s, Call *call, const Want *want) {
    MAY_COMMIT(s);
    if (call->entry)
        show_presence(s, call->entry);
    Want flagged;
    if (s->is_patient || s->ignores_lost) {
        flagged = *want;
        flagged.flags |= s->is_patient ? WANT_PATIENT : WANT_IGNORE;
        want = &flagged;
    }
    Status status = admission_in_queue(s, call->entry, want);
    if (status != ST_WAIT && status != ST_DEFER && status != ST_NO_CONSUMER)
        return status;
    if (status == ST_WAIT && call->entry && want->kind == TICKET_WRITER && keys_are_stalled(s)) {
        STORE(s->h->peer_left_at, 0);
        wait_queue_hurry_writers(s, want->key_or_position);
    }
    if (is_urgent(s, call, want))
        return ST_OK;
    if (status == ST_NO_CONSUMER) {
        s->detail = ticket_first(s, TICKET_LAST_CONSUMER)->flags & ENDED_WELL;
        return status;
    }
    if (want->kind == TICKET_WATCHER && !(want->flags & WANT_PEEK))
        wait_queue_hurry_writers(s, want->key_or_position);
    if (!call->entry && (call->joins || status == ST_DEFER)) {
        Status failure = join(s, call, want);
        if (failure)
            return failure;
    }
    if (call->entry)
        update_entry(s, call->entry, want, status);
    return status;
}

void wait_queue_remove(Segment *s, Ticket *entry) {
    Header *h = s->h;
    u64 now = os_now(), *blocked = entry->kind == TICKET_WRITER ? &h->writers_blocked : &h->readers_blocked;
    if (now > entry->since)
        ADD(s, *blocked, now - entry->since);
    if (ticket_first(s, TICKET_READER) == entry)
        claim_release(s);
    ticket_become(s, entry, TICKET_FREE);
}

void wait_queue_leave(Segment *s, Call *call) {
    if (call->entry)
        wait_queue_remove(s, call->entry);
    call->entry = NULL;
}

static bool has_news_for_all(const Segment *s) {
    return s->h->closed || ticket_exists(s, TICKET_LOST) ||
           (s->h->identity.producers && s->h->producers_replaced && !ticket_exists(s, TICKET_PRODUCER));
}

/* Usually a waiter that must go on waiting holds up all those behind it. With `may_overtake`, that is not so. */
static void wake_in_order(Segment *s, TicketKind kind, bool may_overtake) {
    Ahead ahead = {0};
    u64 now = os_coarse_now(), deferred = 0;
    FOR_LIST(s, t, kind) {
        if (ticket_is_absent(s, t, now))
            continue;
        Want want = want_of(t);
        Status status = admission(s, &want, ahead);
        deferred += status == ST_DEFER;
        if (!may_overtake && (status == ST_WAIT || deferred > DEFERRED_AT_ONCE))
            return;
        if (status != ST_WAIT && !t->ready_since)
            SET_UNJOURNALLED(t->ready_since, now);
        if (status != ST_WAIT && status != ST_DEFER)
            wake(s, t);
        count_ahead(&ahead, t, now);
    }
}

static void wake_watchers(Segment *s) {
    /* In a ring, each insert fills a position. */
    bool concerns_all = s->wakes_watchers || has_news_for_all(s) || !s->storage->has_keys;
    FOR_LIST(s, t, TICKET_WATCHER) {
        Want want = want_of(t);
        if ((concerns_all || t->key == s->added_key || t->flags & WANT_ANY) &&
            admission(s, &want, (Ahead){0}) != ST_WAIT)
            wake(s, t);
    }
}

void wait_queue_wake(Segment *s) {
    if (ticket_exists(s, TICKET_READER)) {
        claim_extend(s);
        wake_in_order(s, TICKET_READER, has_news_for_all(s));
    }
    if (ticket_exists(s, TICKET_WRITER))
        wake_in_order(s, TICKET_WRITER, keys_may_overtake(s) || ticket_exists(s, TICKET_LAST_CONSUMER));
    if (ticket_exists(s, TICKET_WATCHER) && (s->added || s->wakes_watchers || has_news_for_all(s)))
        wake_watchers(s);
    s->added = s->wakes_watchers = false;
}

void wait_queue_wake_all(Segment *s, u64 owner) {
    /* The caller has just set a flag, such as `unlinked`. A call has a like fence before it sleeps, so either we see
     * its ticket or it sees that flag. */
    atomic_thread_fence(memory_order_seq_cst);
    Ticket *t;
    u64 limit = slabs_begin_scan(s);
    FOR_TICKETS_BELOW(s, t, limit)
    if ((kind_waits(t->kind) || t->kind == TICKET_NOTIFIER) && (!owner || t->owner == owner)) {
        STORE(t->woken, 1);
        sem_post(&t->semaphore);
    }
    slabs_end_scan(s, limit);
}
