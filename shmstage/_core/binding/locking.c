/* Taking the lock, and the maintenance that every peer shares. Nothing here waits for a stopped lock
 * holder, except `run_locked`, which does so without the GIL and for a bounded time. */
#include "binding.h"

#include <sched.h>

#define LOCK_PATIENCE (100 * MILLISECOND)
#define SWEEP_INTERVAL (100 * MILLISECOND)
#define FULL_CHECK_BYTES (2 * MIB)
enum { LOCK_SPINS = 40, LOCK_YIELDS = 16, FEW_PEERS = 64 };

static Status wait_for_lock(Handle *self, Wait *w) {
    Segment *s = &self->s;
    u64 start = os_now();
    w->began = w->began ? w->began : start;
    w->lock_wait_began = w->lock_wait_began ? w->lock_wait_began : start;
    u64 limit = MAX(w->began + w->timeout, w->lock_wait_began) + LOCK_PATIENCE;
    for (unsigned round = 0; !lock_take_over(s); round++) {
        u64 now = os_now(), pause = MIN((now - w->lock_wait_began) / 4, 10 * MILLISECOND);
        s->detail = lock_holder(s);
        if (now >= limit)
            return ST_LOCK_TIMEOUT;
        w->delay = MIN(pause, limit - now);
        if (w->notifier && now - start > MILLISECOND)
            return ST_WAIT;
        PyThreadState *thread = PyEval_SaveThread();
        if (round < LOCK_YIELDS)
            sched_yield();
        else
            os_sleep(w->notifier ? 50 * MICROSECOND : w->delay);
        PyEval_RestoreThread(thread);
        Status status = PyErr_CheckSignals() ? ST_RAISED : usable(self);
        if (status && !(status == ST_DETACHED && w->outlasts_detach && s->me))
            return status;
        if (lock_try(s, LOCK_SPINS))
            break;
    }
    return ST_OK;
}

/* A handle's first critical section checks the segment before anything follows an offset in it. */
static bool verify(Handle *self) {
    Segment *s = &self->s;
    if (s->took_over && !lock_recover(s))
        return false;
    fast_path_count(s);
    u64 extent = LOAD(s->h->extent);
    self->problem = extent <= FULL_CHECK_BYTES ? check_all(s, extent) : check_header(s, extent);
    if (self->problem)
        lock_forfeit(s);
    return self->verified = !self->problem;
}

static bool enter(Handle *self) {
    if ((self->verified || verify(self)) && lock_enter(&self->s))
        return true;
    self->problem = self->problem ? self->problem : "journal: an entry lies outside the segment";
    return false;
}

Status run_locked(Handle *self, Wait *w, Operation *operation, void *argument) {
    Segment *s = &self->s;
    Status status = lock_try(s, LOCK_SPINS) ? ST_OK : wait_for_lock(self, w);
    if (status)
        return status;
    if (!enter(self))
        return ST_DAMAGED;
    w->lock_wait_began = 0;
    if (w->owner != s->me && w->is_bound) {
        lock_release(s);
        return ST_FORKED;
    }
    if (w->owner != s->me) /* a signal handler has forked, and the entry stayed with the parent */
        w->call.entry = NULL;
    w->owner = s->me;
    if (w->notifier && !w->notifier->ticket && !(status = ticket_ensure(s))) {
        w->notifier->ticket = ticket_new(s, TICKET_NOTIFIER, 0);
        journal_commit(s);
    }
    w->call.notifier = w->notifier ? w->notifier->ticket : NULL;
    status = status ? status : operation(s, &w->call, argument);
    lock_release(s);
    return status;
}

bool lock_if_free(Handle *self) {
    Segment *s = &self->s;
    return s->me && (lock_try(s, LOCK_SPINS) || lock_take_over(s)) && enter(self);
}

bool lock_soon(Handle *self, u64 patience) {
    for (u64 end = 0; !lock_if_free(self); os_sleep(100 * MICROSECOND)) {
        end = end ? end : os_now() + patience;
        if (!self->s.me || os_now() > end)
            return false;
    }
    return true;
}

void let_go(Handle *self, Ticket *t) {
    Segment *s = &self->s;
    if (t->owner != s->me)
        return;
    if (lock_if_free(self)) {
        ticket_release(s, t);
        lock_release(s);
    } else {
        ticket_decide(s, t, OUTCOME_ABANDONED);
    }
}

/* The kernel's cost for each probe grows with the number of peers. So a crowd is swept less often, and whoever sweeps
 * does it for all. */
bool sweep(Handle *self, bool even_if_recent) {
    Header *h = self->s.h;
    u64 now = os_now(), peers = LOAD(h->peers_used), interval = SWEEP_INTERVAL + peers * 200 * MICROSECOND;
    /* True if `next_sweep` is past, and also if it is too far ahead, as a peer in another time namespace may set it. */
    if (LOAD(h->next_sweep) - now > interval || (even_if_recent && peers <= FEW_PEERS)) {
        STORE(h->next_sweep, now + interval);
        peer_sweep(&self->s);
    }
    tickets_recall(&self->s);
    return LOAD(h->needs_cleanup);
}

void purge(Handle *self, u64 duration) {
    Segment *s = &self->s;
    for (u64 end = os_now() + duration; s->h->retired && os_now() < end && lock_if_free(self);) {
        if (s->h->retired)
            pages_purge_step(s);
        lock_release(s);
    }
}

static bool is_exiting;

PyObject *note_exit(PyObject *module, PyObject *exits) {
    is_exiting = exits == Py_True;
    for (Handle *self = joined_handles; self; self = self->next) {
        self->next_maintenance = 0;
        if (self->s.me)
            peer_of(&self->s, self->s.me)->is_active = 0;
    }
    Py_RETURN_NONE;
}

void maintain(Handle *self) {
    Segment *s = &self->s;
    self->next_maintenance = os_coarse_now() + SWEEP_INTERVAL;
    peer_of(s, s->me)->is_active = !is_exiting;
    counts_note(s);
    sweep(self, false);
    if (!lock_if_free(self))
        return;
    s->storage->shrink(s);
    slabs_shrink(s);
    u64 now = os_now();
    if (heap_window_is_over(s, now)) {
        slabs_note_unused(s);
        free_list_empty(s);
        heap_retire_idle(s, now);
    }
    lock_release(s);
    purge(self, 20 * MILLISECOND);
}

bool reclaim(Handle *self) {
    Segment *s = &self->s;
    sweep(self, true);
    if (!lock_if_free(self))
        return false;
    slabs_shrink(s);
    free_list_remove(s);
    heap_retire_all_free(s);
    lock_release(s);
    purge(self, FOREVER);
    return !s->h->retired;
}

/* A damaged container may be unlinked too, so it is checked first. */
static void clear_unlinked(Handle *self) {
    Segment *s = &self->s;
    if ((s->h->count || s->h->incomplete || EXTENDED(s, newest) || fast_path_size(s)) &&
        lock_soon(self, SHORT_PATIENCE)) {
        if (!check_all(s, LOAD(s->h->extent)))
            stream_clear(s);
        lock_release(s);
    }
}

void reclaim_if_deserted(Handle *self, bool stays) {
    Segment *s = &self->s;
    bool unlinked = LOAD(s->h->unlinked);
    if (!s->me || (!unlinked && os_byte_is_locked(s->fd, BYTE_ATTACHED)))
        return;
    if (unlinked && !stays && !peer_has_company(s, true) && !peer_has_company(s, false))
        return; /* the kernel is about to free it all */
    if (unlinked)
        clear_unlinked(self);
    for (u64 end = os_now() + SHORT_PATIENCE; !reclaim(self) && os_now() < end;)
        os_sleep(100 * MICROSECOND);
}
