/* The life of a blocking call: try, spin briefly, join the wait queue and sleep, and give up cleanly. */
#include "binding.h"

#include <sched.h>
#include <structmember.h>

#define LONGEST_SPIN (100 * MICROSECOND)
#define SHORTEST_SPIN (2 * MICROSECOND)
#define OWN_LEASES_WARNING (1000 * MILLISECOND)
enum { QUICK_LOOKS = 32, LONGEST_REST = 128 }; /* in pauses of the CPU; see comes_at_once */
enum { POLLERS = 32 }; /* an event loop's waiters together look no more often than so many would */

PyObject *WouldBlock;

bool wait_prepare(Handle *self, Wait *w, PyObject *timeout) {
    BLANK Wait blank = {.timeout = FOREVER};
    *w = blank;
    if (timeout == Py_None)
        return true;
    int overflow; /* with which the result is -1 */
    double seconds = PyFloat_CheckExact(timeout)  ? PyFloat_AS_DOUBLE(timeout)
                     : PyLong_CheckExact(timeout) ? (double)PyLong_AsLongAndOverflow(timeout, &overflow)
                                                  : -1;
    if (!(seconds >= 0)) {
        PyObject *checked = PyObject_CallMethod(self->callbacks, "seconds", "(O)", timeout);
        if (!checked)
            return false;
        seconds = PyFloat_AsDouble(checked);
        Py_DECREF(checked);
    }
    w->timeout = nanoseconds(seconds);
    return true;
}

/* It comes before a call takes anything, since a warning may be raised. */
static bool warn_of_lost_producers(Handle *self) {
    if (self->state || !(ticket_exists(&self->s, TICKET_LOST) || self->s.h->producers_replaced) ||
        os_coarse_now() < self->next_look_for_lost)
        return true;
    self->next_look_for_lost = os_coarse_now() + POLL_INTERVAL;
    PyObject *done = PyObject_CallMethod(self->callbacks, "warn_of_lost_producers", "O", self);
    Py_XDECREF(done);
    return done != NULL;
}

Wait *call_begin(Handle *self, Wait *own, PyObject *patience) {
    bool resumed = Py_IS_TYPE(patience, &WaiterType);
    if (!resumed && !wait_prepare(self, own, patience))
        return NULL;
    if (self->state) {
        raise_status(self, self->state, NULL);
        return NULL;
    }
    self->users++;
    return resumed ? &((Waiter *)patience)->wait : own;
}

Wait *call_begin_read(Handle *self, Wait *own, PyObject *patience) {
    return !self->s.ignores_lost || warn_of_lost_producers(self) ? call_begin(self, own, patience) : NULL;
}

static SideKind awaited_side(const Wait *w) { return w->want.kind == TICKET_WRITER ? SIDE_GET : SIDE_PUT; }

/* The total of the other side at which a call that a critical section has told to wait may be able to go. */
static u64 awaited_total(const Segment *s, const Wait *w) {
    if (w->want.kind == TICKET_WATCHER && s->storage->is_broadcast)
        return (u64)w->want.key_or_position + 1;
    if (w->want.kind != TICKET_READER)
        return counts_total(s, awaited_side(w)) + 1;
    Counts now = counts_now(s);
    u64 wanted = w->want.elements;
    return MAX(now.total_out + wanted, now.size < wanted ? now.total_in - now.size + wanted : 0);
}

/* Spins until the other side's total is `target`, and returns whether it came to that. The time allowed doubles when
 * that works and halves when it does not, so it costs little where elements are rare or processes outnumber cores. */
static bool spin(Handle *self, const Wait *w, u64 target) {
    u64 now = os_now(), end = w->began + MIN(self->spin, w->timeout);
    if (now >= end)
        return false;
    PyThreadState *thread = PyEval_SaveThread();
    for (u64 start = now; counts_total(&self->s, awaited_side(w)) < target && now < end; now = os_now()) {
        if (now - start > SHORTEST_SPIN)
            sched_yield();
        for (unsigned i = 0; i < 4; i++)
            os_relax();
    }
    PyEval_RestoreThread(thread);
    bool lucky = now < end;
    self->spin = lucky ? MIN(2 * self->spin, LONGEST_SPIN) : MAX(self->spin / 2, SHORTEST_SPIN);
    return lucky;
}

/* It reads the ledger without the lock, which is good enough for a warning. */
static bool waits_for_own_leases(const Handle *self, const Wait *w) {
    const Segment *s = &self->s;
    return self->leased && w->want.kind != TICKET_WRITER && s->me && stream_has_ended(s) &&
           s->extension->leased == self->leased;
}

static bool report_long_wait(Handle *self, Wait *w, u64 waited) {
    PyObject *done =
        PyObject_CallMethod(self->callbacks, "still_waiting", "Oid", self, (int)w->want.kind, (double)waited / 1e9);
    if (done && !w->has_warned && waited >= OWN_LEASES_WARNING && (w->has_warned = waits_for_own_leases(self, w)))
        Py_SETREF(done, PyObject_CallMethod(self->callbacks, "warn_of_own_leases", "K", self->leased));
    Py_XDECREF(done);
    return done != NULL;
}

static Status sleep_in_queue(Handle *self, Wait *w, u64 now) {
    if (now - w->began >= POLL_INTERVAL && !report_long_wait(self, w, now - w->began))
        return ST_RAISED;
    if (w->notifier)
        return ST_WAIT;
    if (PyErr_CheckSignals())
        return ST_RAISED;
    atomic_thread_fence(memory_order_seq_cst); /* see wait_queue_wake_all */
    Status status = usable(self);
    if (status || w->owner != self->s.me)
        return status;
    PyThreadState *thread = PyEval_SaveThread();
    os_sleep_on(&w->call.entry->semaphore, w->delay);
    PyEval_RestoreThread(thread);
    /* If the wait was this short, spinning a little longer would have saved the sleep. */
    if (os_now() - w->began < LONGEST_SPIN)
        self->spin = MIN(4 * self->spin, LONGEST_SPIN);
    return PyErr_CheckSignals() ? ST_RAISED : ST_OK;
}

/* The other side of a busy fast path comes sooner than the GIL could be dropped and taken again. */
static bool comes_at_once(const Segment *s, const Wait *w, u64 target) {
    /* Each look costs the other side a cache miss. So a writer lets a deep queue's reader get well ahead first. */
    for (u64 rest = w->want.kind == TICKET_WRITER ? MIN(s->h->identity.capacity / 2, LONGEST_REST) : 0; rest; rest--)
        os_relax();
    for (unsigned looks = QUICK_LOOKS; looks; looks--) {
        os_relax();
        if (counts_total(s, awaited_side(w)) >= target)
            return true;
    }
    return false;
}

bool call_on_fast_path(Handle *self, Wait *w, Shortcut *shortcut, void *argument) {
    Segment *s = &self->s;
    for (bool is_first = true; !w->call.joins && !w->call.entry && !usable(self) && fast_path_size(s);
         is_first = false) {
        if (os_coarse_now() >= self->next_maintenance)
            maintain(self);
        Status status = self->verified ? shortcut(s, argument) : ST_FALLBACK;
        if (status == ST_OK) {
            w->owner = s->me;
            return true;
        }
        if (status == ST_FALLBACK || w->notifier || !w->timeout)
            return false;
        u64 target = s->detail + 1;
        if (is_first && comes_at_once(s, w, target))
            continue;
        w->began = w->began ? w->began : os_now();
        w->call.joins = !spin(self, w, target);
    }
    return false;
}

static bool is_for_the_next_element(const Segment *s, Want want) {
    return want.kind == TICKET_READER || (want.kind == TICKET_WATCHER && s->storage->is_broadcast);
}

/* Whether finding a dead peer could end this wait. It needs no lock, as the tickets of the dead do not change. */
static bool may_wait_for_the_dead(const Segment *s, const Wait *w) {
    return !is_for_the_next_element(s, w->want) || EXTENDED(s, leased) || ticket_exists(s, TICKET_READER) ||
           ticket_exists(s, TICKET_WRITER) || ticket_exists(s, TICKET_RESERVATION) || ticket_exists(s, TICKET_PRODUCER);
}

/* Repeats the operation until it is done or has failed. It returns ST_WAIT only to an event loop's call. */
Status call_drive(Handle *self, Wait *w, Operation *operation, void *argument) {
    for (bool reclaimed = false, swept = false;;) {
        Status status = usable(self);
        if (status)
            return status;
        if (os_coarse_now() >= self->next_maintenance)
            maintain(self);
        status = run_locked(self, w, operation, argument);
        if ((status == ST_NO_SPACE || status == ST_NO_RANGE) && !reclaimed) {
            reclaimed = reclaim(self);
            continue;
        }
        if ((status != ST_WAIT && status != ST_DEFER) || w->lock_wait_began)
            return status;
        u64 now = os_now();
        w->began = w->began ? w->began : now;
        /* Letting an earlier waiter go first ends within GRACE, so it is no reason to time out. */
        u64 deadline = w->began + w->timeout + (status == ST_DEFER ? 2 * GRACE : 0);
        bool is_gathering = status == ST_WAIT && w->call.due;
        if (is_gathering && now >= MIN(deadline, w->call.due)) {
            w->call.due = MIN(now, w->call.due); /* at its timeout too, a batch goes with what it has */
        } else if (now >= deadline) {
            if (swept || !sweep(self, may_wait_for_the_dead(&self->s, w)))
                return ST_TIMEOUT;
            swept = true;
        } else if (!w->call.entry) {
            w->call.joins = w->notifier || !spin(self, w, awaited_total(&self->s, w));
        } else {
            u64 crowding = 1 + (w->notifier ? w->notifier->waiters / POLLERS : 0);
            w->delay = MIN(deadline - now, crowding * (status == ST_DEFER ? GRACE / 2 : POLL_INTERVAL));
            w->delay = is_gathering ? MIN(w->delay, w->call.due - now) : w->delay;
            if ((status = sleep_in_queue(self, w, now)))
                return status;
        }
    }
}

/* A get of a key leaves word of that key, for key_is_awaited. */
void call_withdraw(Handle *self, Wait *w) {
    if (w->want.kind == TICKET_WATCHER && !(w->want.flags & WANT_PEEK) && w->began && self->s.me) {
        Peer *peer = peer_of(&self->s, self->s.me);
        peer->missed_key = w->want.key_or_position;
        __atomic_store_n(&peer->has_missed, 1, __ATOMIC_RELEASE);
    }
    if (w->call.entry && w->owner == self->s.me)
        let_go(self, w->call.entry);
    if (w->written && w->owner == self->s.me)
        let_go(self, w->written);
    w->call.entry = w->written = NULL;
    w->want.kind = TICKET_FREE;
}

typedef struct {
    Read *read;
    const Hold *subscription;
} Undoing;

/* The subscription may have ended while this waited for the lock. */
static Status undo(Segment *s, Call *call, void *argument) {
    const Undoing *undoing = argument;
    return undoing->subscription && !undoing->subscription->ticket ? ST_OK : read_undo(s, call, undoing->read);
}

void call_undo_read(Handle *self, const Wait *w, Read *read, const Hold *subscription) {
    if (w->owner != self->s.me)
        return;
    Undoing undoing = {read, subscription};
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    Wait again = {
        .timeout = w->timeout, .began = w->began, .owner = w->owner, .is_bound = true, .outlasts_detach = true};
    Status status = run_locked(self, &again, undo, &undoing);
    if ((status == ST_NO_SPACE || status == ST_NO_RANGE) && reclaim(self))
        status = run_locked(self, &again, undo, &undoing);
    if (status && status != ST_RAISED && status != ST_UNLINKED && w->owner == self->s.me)
        Py_XDECREF(PyObject_CallMethod(self->callbacks, "warn_of_loss", NULL));
    if (!PyErr_Occurred()) {
        PyErr_Restore(type, error, traceback);
        return;
    }
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
}

PyObject *raise_status(Handle *self, Status status, const Wait *w) {
    Want want = w ? w->want : (Want){0};
    /* A program that polls meets this one all the time, so it is not told who else is attached, unless one is lost. */
    bool is_poll = status == ST_TIMEOUT && w && !w->timeout && is_for_the_next_element(&self->s, want) &&
                   !(self->s.is_patient && ticket_exists(&self->s, TICKET_LOST));
    PyObject *error = is_poll ? PyObject_CallMethod(self->callbacks, "not_there_yet", "KKK", want.elements,
                                                    EXTENDED(&self->s, leased), counts_now(&self->s).size)
                              : PyObject_CallMethod(self->callbacks, "error", "OiLziKKL", self, (int)status,
                                                    (long long)self->s.detail, self->problem, (int)want.kind,
                                                    want.elements, want.next_bytes, (long long)want.key_or_position);
    if (error) {
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
        Py_DECREF(error);
    }
    return NULL;
}

PyObject *raise_too_old(Handle *self, const char *call) {
    self->problem = call;
    raise_status(self, ST_TOO_OLD, NULL);
    self->problem = NULL;
    return NULL;
}

bool require_format_2(Handle *self, const char *call) { return self->s.extension || raise_too_old(self, call); }

PyObject *call_end(Handle *self, Wait *w, Status status, PyObject *result) {
    if (status == ST_WAIT) {
        PyErr_SetNone(WouldBlock);
    } else if (status) {
        Wait failed = *w;
        u64 detail = self->s.detail;
        call_withdraw(self, w);
        self->s.detail = detail;
        if (status != ST_RAISED)
            raise_status(self, status, &failed);
    }
    w->want.kind = status == ST_WAIT ? w->want.kind : TICKET_FREE;
    mapping_unuse(self);
    return result;
}

PyObject *call_simply(Handle *self, PyObject *patience, Operation *operation, void *argument) {
    Wait own, *w = call_begin(self, &own, patience);
    if (!w)
        return NULL;
    Status status = call_drive(self, w, operation, argument);
    return call_end(self, w, status, status ? NULL : Py_NewRef(Py_None));
}

static PyObject *waiter_withdraw(Waiter *waiter, PyObject *unused) {
    call_withdraw(waiter->wait.notifier->handle, &waiter->wait);
    Py_RETURN_NONE;
}

static PyObject *waiter_is_woken(Waiter *waiter, PyObject *unused) {
    const Wait *w = &waiter->wait;
    return PyBool_FromLong(w->call.entry && LOAD(w->call.entry->woken));
}

static void waiter_dealloc(Waiter *waiter) {
    call_withdraw(waiter->wait.notifier->handle, &waiter->wait);
    waiter->wait.notifier->waiters--;
    Py_DECREF(waiter->wait.notifier);
    PyObject_Free(waiter);
}

PyTypeObject WaiterType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmstage._core.Waiter",
    .tp_basicsize = sizeof(Waiter),
    .tp_dealloc = (destructor)waiter_dealloc,
    .tp_methods = (PyMethodDef[]){{"withdraw", (PyCFunction)waiter_withdraw, METH_NOARGS, NULL},
                                  {"is_woken", (PyCFunction)waiter_is_woken, METH_NOARGS, NULL},
                                  {0}},
    .tp_members = (PyMemberDef[]){{"delay_ns", T_ULONG, offsetof(Waiter, wait.delay), READONLY, NULL},
                                  {"kind", T_UINT, offsetof(Waiter, wait.want.kind), READONLY, NULL},
                                  {"rows_done", T_ULONG, offsetof(Waiter, wait.rows_done), READONLY, NULL},
                                  {0}},
};
