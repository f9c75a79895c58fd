/* `_core.Lease`: an element, and the View whose ticket leases it. The element's arrays refer to that View and not to
 * the Lease, so a Lease that is dropped is noticed at once. Settling one never waits. */
#include "binding.h"

#include <structmember.h>

#define SETTLING_PATIENCE (1 * MILLISECOND) /* after which the next holder of the lock settles it */

typedef struct {
    PyObject_HEAD
    Hold *view; /* NULL once `ack` or `abort` has been called */
    Handle *handle;
    PyObject *element;
    PyObject *kept; /* the handle's Python half, which would detach if it were dropped */
    u64 attempt;
} Lease;

/* The caller owns a reference to `view`. If that is the only one, nothing needs the ticket afterwards. */
static void settle(Hold *view, bool is_acked) {
    Handle *self = view->handle;
    view->is_open = false;
    self->leased -= view->leased;
    if (os_coarse_now() >= self->next_maintenance)
        counts_note(&self->s); /* or the time of the lease would count as a stall */
    if (!is_acked || Py_REFCNT(view) > 1) {
        fast_path_note_bypass(&self->s);
    } else if (fast_path_ack(&self->s, view->ticket)) {
        view->ticket = NULL;
        return;
    }
    if (!lock_soon(self, SETTLING_PATIENCE)) {
        ticket_decide(&self->s, view->ticket, is_acked ? OUTCOME_ACKED : OUTCOME_ABORTED);
        return;
    }
    lease_settle(&self->s, view->ticket, is_acked);
    if (Py_REFCNT(view) == 1) {
        journal_commit(&self->s);
        ticket_release(&self->s, view->ticket);
        view->ticket = NULL;
    }
    lock_release(&self->s);
}

void leases_return(Handle *self) {
    for (Hold *hold = self->holds; self->leased && hold; hold = hold->next)
        if (Py_IS_TYPE(hold, &ViewType) && hold->is_open)
            settle(hold, false);
}

PyObject *lease_open(Hold *view, const Read *read, PyObject *element, PyObject *const *terms) {
    Handle *self = view->handle;
    PyTypeObject *type = (PyTypeObject *)terms[0];
    Lease *lease = element ? (Lease *)type->tp_alloc(type, 0) : NULL;
    Status status = view->owner != self->s.me ? ST_FORKED : self->state;
    if (status != ST_FORKED) {
        view->is_open = true;
        self->leased += view->leased = read->selection.count;
    }
    if (lease && !status) {
        *lease = (Lease){lease->ob_base, (Hold *)Py_NewRef(view), (Handle *)Py_NewRef(self),
                         element,        Py_NewRef(terms[1]),     read->attempt};
        return (PyObject *)lease;
    }
    if (view->is_open)
        settle(view, false);
    Py_XDECREF(element);
    Py_XDECREF(lease);
    return lease ? raise_status(self, status, NULL) : NULL;
}

static bool require_open(Lease *lease) {
    const Hold *view = lease->view;
    Status status = !view                                ? ST_SETTLED
                    : view->owner != lease->handle->s.me ? ST_INHERITED
                    : view->is_open                      ? ST_OK
                                                         : ST_DETACHED;
    return !status || raise_status(lease->handle, status, NULL);
}

static PyObject *finish(Lease *lease, bool is_acked) {
    if (!require_open(lease))
        return NULL;
    settle(lease->view, is_acked);
    Py_CLEAR(lease->view);
    Py_RETURN_NONE;
}

static PyObject *ack(Lease *lease, PyObject *unused) { return finish(lease, true); }

static PyObject *abort_lease(Lease *lease, PyObject *unused) { return finish(lease, false); }

static PyObject *enter_block(Lease *lease, PyObject *unused) {
    return require_open(lease) ? Py_NewRef(lease->element) : NULL;
}

/* The block may have settled it itself. An exception on its way out is never replaced by one of ours. */
static PyObject *leave_block(Lease *lease, PyObject *const *args, Py_ssize_t count) {
    bool has_failed = count && args[0] != Py_None;
    if (!lease->view || (has_failed && !lease->view->is_open))
        Py_RETURN_NONE;
    return finish(lease, !has_failed);
}

static void finalize(Lease *lease) {
    if (!lease->view || !lease->view->is_open)
        return;
    settle(lease->view, false);
    if (!Py_IsInitialized())
        return;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *warned = PyObject_CallMethod(lease->handle->callbacks, "warn_of_dropped_lease", NULL);
    if (!warned)
        PyErr_WriteUnraisable(NULL);
    Py_XDECREF(warned);
    PyErr_Restore(type, error, traceback);
}

static int traverse(Lease *lease, visitproc visitor, void *argument) {
    int stop = lease->element ? visitor(lease->element, argument) : 0;
    return stop || !lease->kept ? stop : visitor(lease->kept, argument);
}

/* Only Python's subclasses are instantiated, and their deallocator has called `finalize`. */
static void dealloc(Lease *lease) {
    PyObject_GC_UnTrack(lease);
    Py_XDECREF(lease->element);
    Py_XDECREF(lease->view);
    Py_XDECREF(lease->kept);
    Py_XDECREF(lease->handle);
    Py_TYPE(lease)->tp_free(lease);
}

PyTypeObject LeaseType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmstage._core.Lease",
    .tp_basicsize = sizeof(Lease),
    .tp_flags = Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_dealloc = (destructor)dealloc,
    .tp_finalize = (destructor)finalize,
    .tp_traverse = (traverseproc)traverse,
    .tp_methods = (PyMethodDef[]){{"ack", (PyCFunction)ack, METH_NOARGS,
                                   "Acknowledge: the elements are done with. It never waits."},
                                  {"abort", (PyCFunction)abort_lease, METH_NOARGS,
                                   "Give the elements back, for the next reader. It never waits."},
                                  {"__enter__", (PyCFunction)enter_block, METH_NOARGS, NULL},
                                  {"__exit__", (PyCFunction)(void (*)(void))leave_block, METH_FASTCALL, NULL},
                                  {0}},
    .tp_members = (PyMemberDef[]){{"element", T_OBJECT, offsetof(Lease, element), READONLY, "What was leased."},
                                  {"attempt", T_ULONG, offsetof(Lease, attempt), READONLY, "1 at the first delivery."},
                                  {0}},
};
