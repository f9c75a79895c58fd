/* The lock. Its word names the holder, so anyone can ask the kernel whether the holder lives, and
 * take over if not. Visits are short and nobody sleeps on the word, so unlocking is one store. */
#include "engine.h"

bool lock_try(Segment *s, unsigned spins) {
    for (unsigned pause = 1;; pause = MIN(2 * pause, 16)) {
        u64 unheld = 0;
        if (atomic_compare_exchange_strong_explicit(&s->h->lock, &unheld, s->me, memory_order_acquire,
                                                    memory_order_relaxed)) {
            prefetch(&s->h->count, 1);
            prefetch(s->last_quick_list ? s->last_quick_list : &s->h->count, 1);
            CRASH_POINT();
            return true;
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
    if (!holder || (holder != s->me && peer_is_alive(s, holder)) ||
        !atomic_compare_exchange_strong(&s->h->lock, &holder, s->me))
        return false;
    CRASH_POINT();
    s->took_over = true;
    return true;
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
    STORE(s->h->untidy, 1);
    return true;
}

void lock_forfeit(Segment *s) { STORE(s->h->lock, NOBODY); }

bool lock_enter(Segment *s) {
    if (s->took_over && !lock_recover(s))
        return false;
    WATCH_LEDGER(s);
    if (LOAD(s->h->untidy)) {
        /* An exchange and not a store, so that the scan sees the fate of every ticket whose owner has set this flag. */
        atomic_exchange(&s->h->untidy, 0);
        if (s->h->clearing)
            stream_clear(s);
        tickets_tidy(s);
    }
    return true;
}

void lock_release(Segment *s) {
    Header *h = s->h;
    journal_commit(s);
    if (h->garbage)
        heap_collect_garbage(s);
    line_wake(s);
    WATCH_LEDGER(NULL);
    STORE(h->shown.size, h->count - h->claimed);
    STORE(h->shown.incomplete, h->incomplete);
    STORE(h->shown.nbytes, h->nbytes - h->claimed_bytes);
    STORE(h->shown.total_in, h->total_in);
    STORE(h->shown.total_out, h->total_out);
    STORE(h->shown.closed, h->closed);
    CRASH_POINT();
    STORE(h->lock, 0);
    CRASH_POINT();
    while (s->bell_count)
        sem_post(&s->bells[--s->bell_count]->semaphore);
}
