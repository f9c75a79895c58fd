/* Tickets as Python objects: views, reservations, producers and bells (Hold), and an event loop's
 * places in line (Waiter). Dropping one never waits. */
#include "binding.h"

#include <structmember.h>

Hold *hold_new(Handle *self) {
    Hold *hold = PyObject_New(Hold, &HoldType);
    if (!hold)
        return NULL;
    *hold = (Hold){hold->ob_base, (Handle *)Py_NewRef(self), .writable = true, .next = self->holds};
    if (hold->next)
        hold->next->prev = hold;
    self->holds = hold;
    self->users++;
    return hold;
}

static void hold_dealloc(Hold *hold) {
    Handle *self = hold->handle;
    *(hold->prev ? &hold->prev->next : &self->holds) = hold->next;
    if (hold->next)
        hold->next->prev = hold->prev;
    if (hold->ticket)
        let_go(self, hold->ticket);
    PyObject_Free(hold);
    handle_unuse(self);
    Py_DECREF(self);
}

/* NumPy asks this before it makes a view writable again. */
static int hold_getbuffer(Hold *hold, Py_buffer *view, int flags) {
    Py_ssize_t size = hold->record ? (Py_ssize_t)block_size(hold->record) : 0;
    return PyBuffer_FillInfo(view, (PyObject *)hold, hold->record, size, !hold->writable, flags);
}

static PyObject *hold_abort(Hold *hold, PyObject *unused) {
    if (hold->reserving) {
        hold->reserving = hold->writable = false;
        ticket_decide(&hold->handle->s, hold->ticket, FATE_ABORTED);
        if (visit_if_free(hold->handle))
            lock_release(&hold->handle->s);
    }
    Py_RETURN_NONE;
}

static Status begin(Segment *s, Call *call, void *hold) { return producer_begin(s, &((Hold *)hold)->ticket); }

METHOD(handle_produce) {
    Hold *hold = self->state ? (Hold *)raise_status(self, self->state, NULL) : hold_new(self);
    if (hold)
        peer_bury_dead(&self->s); /* so that it takes the place of one who has only just died */
    PyObject *done = hold ? call_simply(self, Py_None, begin, hold) : NULL;
    if (!done)
        Py_CLEAR(hold);
    Py_XDECREF(done);
    return (PyObject *)hold;
}

typedef struct {
    Hold *hold;
    PyObject *traceback;
} Ending;

static Status end(Segment *s, Call *call, void *argument) {
    Ending *ending = argument;
    Ticket *t = ending->hold->ticket;
    if (t && ending->traceback == Py_None)
        producer_finish(s, t);
    else if (t)
        producer_fail(s, t, PyBytes_AS_STRING(ending->traceback), (u64)PyBytes_GET_SIZE(ending->traceback));
    ending->hold->ticket = NULL;
    return ST_OK;
}

/* A producer's end is recorded even after its handle has detached. */
static PyObject *hold_finish(Hold *hold, PyObject *traceback) {
    Wait w = {.patience = FOREVER, .outlasts_detach = true};
    if (hold->ticket && visit(hold->handle, &w, end, &(Ending){hold, traceback}) == ST_RAISED)
        return NULL;
    Py_RETURN_NONE;
}

METHOD(handle_bell) { return self->state ? raise_status(self, self->state, NULL) : (PyObject *)hold_new(self); }

static PyObject *hold_listen(Hold *hold, PyObject *unused) {
    Ticket *t = hold->ticket;
    bool rung = false;
    PyThreadState *thread = PyEval_SaveThread();
    if (t)
        rung = os_sleep_on(&t->semaphore, os_now() + TICK);
    else
        os_sleep(10 * MILLISECOND);
    while (rung && sem_trywait(&t->semaphore) == 0) {
    }
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(rung);
}

static PyObject *hold_waiter(Hold *bell, PyObject *timeout) {
    Wait w;
    Waiter *waiter = wait_prepare(bell->handle, &w, timeout) ? PyObject_New(Waiter, &WaiterType) : NULL;
    if (waiter) {
        waiter->wait = w;
        waiter->wait.bell = (Hold *)Py_NewRef(bell);
    }
    return (PyObject *)waiter;
}

PyTypeObject HoldType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmstage._core.Hold",
    .tp_basicsize = sizeof(Hold),
    .tp_dealloc = (destructor)hold_dealloc,
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = (getbufferproc)hold_getbuffer},
    .tp_methods = (PyMethodDef[]){{"commit", (PyCFunction)hold_commit, METH_O, NULL},
                                  {"abort", (PyCFunction)hold_abort, METH_NOARGS, NULL},
                                  {"finish", (PyCFunction)hold_finish, METH_O, NULL},
                                  {"listen", (PyCFunction)hold_listen, METH_NOARGS, NULL},
                                  {"waiter", (PyCFunction)hold_waiter, METH_O, NULL},
                                  {0}},
};

static PyObject *waiter_withdraw(Waiter *waiter, PyObject *unused) {
    call_withdraw(waiter->wait.bell->handle, &waiter->wait);
    Py_RETURN_NONE;
}

static PyObject *waiter_is_due(Waiter *waiter, PyObject *unused) {
    const Wait *w = &waiter->wait;
    return PyBool_FromLong(w->call.place && LOAD(w->call.place->rung));
}

static void waiter_dealloc(Waiter *waiter) {
    call_withdraw(waiter->wait.bell->handle, &waiter->wait);
    Py_DECREF(waiter->wait.bell);
    PyObject_Free(waiter);
}

PyTypeObject WaiterType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmstage._core.Waiter",
    .tp_basicsize = sizeof(Waiter),
    .tp_dealloc = (destructor)waiter_dealloc,
    .tp_methods = (PyMethodDef[]){{"withdraw", (PyCFunction)waiter_withdraw, METH_NOARGS, NULL},
                                  {"is_due", (PyCFunction)waiter_is_due, METH_NOARGS, NULL},
                                  {0}},
    .tp_members = (PyMemberDef[]){{"delay_ns", T_ULONG, offsetof(Waiter, wait.delay), READONLY, NULL},
                                  {"rows_done", T_ULONG, offsetof(Waiter, wait.rows_done), READONLY, NULL},
                                  {0}},
};
