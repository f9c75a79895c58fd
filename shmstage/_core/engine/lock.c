/* The lock. Its word names the holder, so anyone can ask the kernel whether the holder lives, and
 * take over if not. Critical sections are short and nobody sleeps on the word, so unlocking is one store.
 * Its holder keeps the fast path paused, and so has the whole segment to itself. */
#include "engine.h"

bool lock_try(Segment *s, unsigned spins) {
    for (unsigned pause = 1;; pause = MIN(2 * pause, 16)) {
        u64 unheld = 0;
        if (atomic_compare_exchange_strong_explicit(&s->h->lock, &unheld, s->me, memory_order_acquire,
                                                    memory_order_relaxed)) {
            prefetch(&s->h->count, 1);
            prefetch(s->last_quick_list ? s->last_quick_list : &s->h->count, 1);
            CRASH_POINT();
            if (fast_path_pause(s, 4 * spins, false))
                return true;
            STORE(s->h->lock, 0);
            return false;
        }
        do {
            if (!spins--)
                return false;
            for (unsigned i = 0; i < pause; i++)
                os_relax();
        } while (atomic_load_explicit(&s->h->lock, memory_order_relaxed));
    }
}

bool lock_take_over(Segment *s) {
    u64 holder = LOAD(s->h->lock);
    /* We never ask for the lock while we hold it. So our own id there is damage, and is treated as a dead holder's. */
    if ((holder ? holder != s->me && peer_is_alive(s, holder) : !fast_path_holder(s)) ||
        !atomic_compare_exchange_strong(&s->h->lock, &holder, s->me))
        return false;
    CRASH_POINT();
    if (!fast_path_pause(s, 0, true)) {
        STORE(s->h->lock, holder ? NOBODY : 0);
        return false;
    }
    s->took_over = holder != 0; /* a call that dies on the fast path leaves nothing to undo */
    return true;
}

u64 lock_holder(const Segment *s) {
    u64 on_fast_path = fast_path_holder(s);
    return on_fast_path ? on_fast_path : LOAD(s->h->lock);
}

bool lock_recover(Segment *s) {
    s->took_over = false;
    if (!journal_roll_back(s)) {
        lock_forfeit(s);
        return false;
    }
    ticket_count_slab(s);
    peer_sweep(s);
    s->wakes_watchers = true;
    STORE(s->h->needs_cleanup, 1);
    return true;
}

void lock_forfeit(Segment *s) { STORE(s->h->lock, NOBODY); }

bool lock_enter(Segment *s) {
    if (s->took_over && !lock_recover(s))
        return false;
    WATCH_LEDGER(s);
    fast_path_count(s);
    fast_path_release_acked(s);
    if (LOAD(s->h->needs_cleanup)) {
        /* An exchange and not a store, so that the scan sees the outcome of every ticket whose owner has set this flag.
         */
        atomic_exchange(&s->h->needs_cleanup, 0);
        if (s->h->clearing)
            stream_clear(s);
        if (EXTENDED(s, overflowing))
            overflow_finish(s);
        tickets_clean_up(s);
    }
    return true;
}

void lock_release(Segment *s) {
    Header *h = s->h;
    journal_commit(s);
    if (s->storage->is_broadcast && s->extension->history)
        subscriptions_trim_history(s);
    if (h->garbage)
        heap_collect_garbage(s);
    wait_queue_wake(s);
    fast_path_review(s);
    WATCH_LEDGER(NULL);
    counts_show(s);
    fast_path_resume(s);
    CRASH_POINT();
    STORE(h->lock, 0);
    CRASH_POINT();
    while (s->notifier_count)
        sem_post(&s->notifiers[--s->notifier_count]->semaphore);
}
