/* The lock. Its word names the holder, so anyone can ask the kernel whether the holder lives, and
 * take over if not. Visits are short and nobody sleeps on the word, so unlocking is one store. */
#include "engine.h"

bool lock_try(Segment *s, unsigned spins) {
    for (unsigned pause = 1;; pause = MIN(2 * pause, 16)) {
        u64 unheld = 0;
        if (atomic_compare_exchange_strong_explicit(&s->h->lock, &unheld, s->me, memory_order_acquire,
                                                    memory_order_relaxed)) {
            prefetch(&s->h->count, 1);
            prefetch(s->quick ? s->quick : &s->h->count, 1);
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

/* Takes the lock from a dead holder. lock_enter then repairs what it left. */
bool lock_take_over(Segment *s) {
    u64 holder = LOAD(s->h->lock);
    /* We never wait while we hold it, so our own id there is damage, not a holder. */
    if (!holder || (holder != s->me && peer_is_alive(s, holder)) ||
        !atomic_compare_exchange_strong(&s->h->lock, &holder, s->me))
        return false;
    CRASH_POINT();
    s->inherited = true;
    return true;
}

/* Undoes a dead holder's transaction. If the journal is damaged, this gives the lock up again. */
bool lock_recover(Segment *s) {
    s->inherited = false;
    if (!journal_roll_back(s)) {
        lock_forfeit(s);
        return false;
    }
    ticket_count_slab(s);
    peer_bury_dead(s);
    STORE(s->h->untidy, 1);
    return true;
}

/* Leaves the lock as a dead holder would, touching nothing else. */
void lock_forfeit(Segment *s) { STORE(s->h->lock, NOBODY); }

/* Finishes what others left, before a visit does its own work. */
bool lock_enter(Segment *s) {
    if (s->inherited && !lock_recover(s))
        return false;
    if (LOAD(s->h->untidy)) {
        /* An exchange, so that the scan sees every ticket abandoned before the flag was set. */
        atomic_exchange(&s->h->untidy, 0);
        if (s->h->clearing)
            stream_clear(s);
        tickets_reap(s);
    }
    return true;
}

void lock_release(Segment *s) {
    Header *h = s->h;
    journal_commit(s);
    if (h->garbage)
        heap_collect(s);
    wait_settle(s);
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
