/* What all holds have in common, and the plainest of them: a View, which keeps a record for the arrays that point into
 * it. Dropping a hold never waits. */
#include "binding.h"

#define WORTH_RECLAIMING (1 * MIB)
#define WORTH_A_SWEEP (64 * KIB) /* a record that a dead child may be holding too */

Hold *hold_new(Handle *self, PyTypeObject *type) {
    Hold *hold = PyObject_New(Hold, type);
    if (!hold)
        return NULL;
    BLANK Hold blank;
    PyObject head = hold->ob_base;
    *hold = blank;
    hold->ob_base = head;
    hold->handle = (Handle *)Py_NewRef(self);
    hold->owner = self->s.me;
    hold->next = self->holds;
    if (hold->next)
        hold->next->prev = hold;
    self->holds = hold;
    self->users++;
    return hold;
}

Hold *hold_view(Handle *self, Ticket *t) {
    Hold *view = hold_new(self, &ViewType);
    if (view) {
        view->ticket = t;
        view->record = AT(&self->s, t->record);
    }
    return view;
}

void hold_dealloc(PyObject *object) {
    Hold *hold = (Hold *)object;
    Handle *self = hold->handle;
    *(hold->prev ? &hold->prev->next : &self->holds) = hold->next;
    if (hold->next)
        hold->next->prev = hold->prev;
    bool makes_no_calls = usable(self) && self->s.me; /* so it must do the handle's maintenance here */
    if (makes_no_calls)
        sweep(self, hold->ticket && hold->record && block_size(hold->record) >= WORTH_A_SWEEP);
    if (hold->ticket)
        let_go(self, hold->ticket);
    if (makes_no_calls && self->s.h->warm > WORTH_RECLAIMING)
        reclaim_if_deserted(self, self->users > 1 || !self->state);
    if (hold->is_borrowed) {
        self->borrowed--;
        mapping_stop_borrowing(self);
    }
    PyObject_Free(hold);
    mapping_unuse(self);
    Py_DECREF(self);
}

/* NumPy asks an array's base for a writable buffer before it lets the array be made writable again. */
static int get_buffer(PyObject *base, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, base, base, 0, 0, flags);
}

PyBufferProcs writable_buffer = {.bf_getbuffer = get_buffer};

PyTypeObject ViewType = {HOLD_TYPE("View")};
