/* What all holds have in common, and the plainest of them: a View, which keeps a record for the arrays that point into
 * it. Dropping a hold never waits. */
#include "binding.h"

Hold *hold_new(Handle *self, PyTypeObject *type) {
    Hold *hold = PyObject_New(Hold, type);
    if (!hold)
        return NULL;
    *hold = (Hold){hold->ob_base, (Handle *)Py_NewRef(self), .is_writable = true, .next = self->holds};
    if (hold->next)
        hold->next->prev = hold;
    self->holds = hold;
    self->users++;
    return hold;
}

void hold_dealloc(PyObject *object) {
    Hold *hold = (Hold *)object;
    Handle *self = hold->handle;
    *(hold->prev ? &hold->prev->next : &self->holds) = hold->next;
    if (hold->next)
        hold->next->prev = hold->prev;
    if (hold->ticket)
        let_go(self, hold->ticket);
    PyObject_Free(hold);
    mapping_unuse(self);
    Py_DECREF(self);
}

/* NumPy asks an array's base for a writable buffer before it lets the array be made writable again. */
static int get_buffer(Hold *hold, Py_buffer *view, int flags) {
    Py_ssize_t size = hold->record ? (Py_ssize_t)block_size(hold->record) : 0;
    return PyBuffer_FillInfo(view, (PyObject *)hold, hold->record, size, !hold->is_writable, flags);
}

PyBufferProcs hold_buffer = {.bf_getbuffer = (getbufferproc)get_buffer};

PyTypeObject ViewType = {HOLD_TYPE("View"), .tp_as_buffer = &hold_buffer};
