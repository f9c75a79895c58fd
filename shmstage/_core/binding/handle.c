/* `_core.Handle`: joining a segment, leaving it, and the table of its methods. */
#include "binding.h"

#include <fcntl.h>
#include <structmember.h>

static void handle_dealloc(Handle *self) {
    aliases_close(self);
    mapping_close(self);
    PyMem_Free(self->components);
    Py_XDECREF(self->callbacks);
    Py_XDECREF(self->schema);
    Py_XDECREF(self->receipts);
    PyObject_Free(self);
}

/* (dtype, name, shape or None, padding bytes or None) */
static bool component_read(Component *c, PyObject *item) {
    PyObject *shape, *padding;
    if (!PyArg_ParseTuple(item, "O!OOO", &PyArrayDescr_Type, &c->dtype, &c->name, &shape, &padding))
        return false;
    c->padding = padding == Py_None ? NULL : PyBytes_AsString(padding);
    c->rank = shape == Py_None ? -1 : PyArray_IntpFromSequence(shape, c->dims, RANK_LIMIT);
    return !PyErr_Occurred();
}

static bool schema_read(Handle *self) {
    PyObject *components;
    if (!(self->schema = PyObject_CallMethod(self->callbacks, "schema_for_core", NULL)) ||
        !PyArg_ParseTuple(self->schema, "iO!O!O", &self->structure, &PyTuple_Type, &components, &PyDict_Type,
                          &self->dtype_texts, &self->text_dtypes))
        return false;
    self->component_count = PyTuple_GET_SIZE(components);
    if (self->component_count && !(self->components = PyMem_Calloc((size_t)self->component_count, sizeof(Component))))
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < self->component_count; i++)
        if (!component_read(&self->components[i], PyTuple_GET_ITEM(components, i)))
            return false;
    return true;
}

/* No Python may run between opening the descriptor and enrolling. A fork would give its child our lock on the file. */
static bool join(Handle *self) {
    Segment *s = &self->s;
    const Ticket *sample = ticket_at(s, 0);
    if (sample && !os_semaphore_is_ours(&sample->semaphore))
        return raise_status(self, ST_OTHER_LIBC, NULL);
    if (os_lock_byte(s->fd, BYTE_ATTACHED, F_RDLCK))
        return PyErr_SetFromErrno(PyExc_OSError);
    u64 owner = peer_take_slot(s, s->fd);
    if (!owner) {
        mapping_close(self);
        return raise_status(self, ST_NO_SLOT, NULL);
    }
    peer_adopt(s, owner);
    mapping_enrol(self);
    if (!lock_if_free(self))
        return !self->problem || raise_status(self, ST_DAMAGED, NULL);
    lock_release(s);
    return true;
}

/* (fd, callbacks). With None for callbacks it only looks, and takes no slot. */
static PyObject *handle_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    int fd;
    PyObject *callbacks;
    Handle *self = PyArg_ParseTuple(args, "iO", &fd, &callbacks) ? (Handle *)type->tp_alloc(type, 0) : NULL;
    if (!self)
        return NULL;
    self->s.fd = self->lending_fd = self->alias_fd = -1;
    self->callbacks = Py_NewRef(callbacks);
    bool joining = callbacks != Py_None;
    self->spin = 16 * MICROSECOND;
    if ((!joining || schema_read(self)) && (mapping_open(self, fd, joining) || PyErr_SetFromErrno(PyExc_OSError)) &&
        (!joining || join(self)))
        return (PyObject *)self;
    self->state = ST_DETACHED;
    mapping_close(self);
    Py_DECREF(self);
    return NULL;
}

/* Views would keep all its pages, so it is unlinked, which lets them be given back. The lock keeps newcomers out. */
static void unlink_if_only_viewed(Handle *self) {
    Segment *s = &self->s;
    if ((self->users || peer_has_company(s, true)) && !peer_has_company(s, false) &&
        !os_lock_byte(s->fd, BYTE_ATTACHED, F_WRLCK)) {
        STORE(s->h->unlinked, 1);
        os_lock_byte(s->fd, BYTE_ATTACHED, F_UNLCK);
    }
}

/* (is_private). Called again, it gives back what others have left since. */
static METHOD(detach) {
    Segment *s = &self->s;
    if (s->me && self->state != ST_DETACHED) {
        peer_of(s, s->me)->detached = 1;
        STORE(s->h->peer_left_at, os_now());
        leases_return(self);
        subscriptions_end(self);
        if (EXTENDED(s, discards)) /* ours among them are orphans now */
            atomic_exchange(&s->h->needs_cleanup, 1);
        wait_queue_wake_all(s, s->me);
        os_lock_byte(s->fd, BYTE_ROLE, F_UNLCK);
        if (self->is_in_run)
            os_lock_byte(s->fd, BYTE_IN_RUN, F_UNLCK);
        os_lock_byte(s->fd, BYTE_ATTACHED, F_UNLCK);
        if (args[0] == Py_True)
            unlink_if_only_viewed(self);
    }
    self->state = ST_DETACHED;
    reservations_disconnect(self);
    aliases_close(self);
    if (s->me && (args[0] != Py_True || LOAD(s->h->unlinked)))
        reclaim_if_deserted(self, self->users);
    self->users++;
    mapping_unuse(self);
    Py_RETURN_NONE;
}

/* It keeps the GIL, so no other thread can detach and close the descriptor meanwhile. */
static METHOD(unlock_name) {
    return PyBool_FromLong(self->s.fd >= 0 && !os_lock_byte(self->s.fd, BYTE_ATTACHED, F_UNLCK));
}

static METHOD(join_run) {
    self->is_in_run = !self->state && !os_lock_byte(self->s.fd, BYTE_IN_RUN, F_RDLCK);
    Py_RETURN_NONE;
}

static METHOD(mark_unlinked) {
    if (!self->s.h)
        return raise_status(self, self->state, NULL);
    STORE(self->s.h->unlinked, 1);
    CRASH_POINT();
    wait_queue_wake_all(&self->s, 0);
    Py_RETURN_NONE;
}

static Status close_stream(Segment *s, Call *call, void *cancel) {
    stream_close(s, cancel == Py_True);
    return ST_OK;
}

static Status clear_stream(Segment *s, Call *call, void *unused) {
    stream_clear(s);
    return ST_OK;
}

/* (cancel, patience) */
static METHOD(close) { return call_simply(self, args[1], close_stream, args[0]); }

/* (patience) */
static METHOD(clear) {
    PyObject *done = call_simply(self, args[0], clear_stream, NULL);
    if (done && !usable(self))
        counts_note(&self->s); /* that a stall is over */
    return done;
}

/* (which, amount) -> that counter, after adding the amount. Format 1 has none, and gives 0. */
static METHOD(add_to_counter) {
    if (!self->s.h)
        return raise_status(self, self->state, NULL);
    if (!self->s.extension)
        return PyLong_FromLong(0);
    u64 amount = PyLong_AsUnsignedLongLongMask(args[1]); /* so a negative one subtracts */
    return PyLong_FromUnsignedLongLong(atomic_fetch_add(&self->s.extension->counters[PyLong_AsLong(args[0])], amount) +
                                       amount);
}

static PyObject *get_unlinked(Handle *self, void *unused) {
    return PyBool_FromLong(!self->s.h || LOAD(self->s.h->unlinked));
}

static PyObject *get_role_word(Handle *self, void *unused) {
    return self->s.h ? PyLong_FromUnsignedLongLong(LOAD(self->s.h->role_word)) : raise_status(self, self->state, NULL);
}

static int set_role_word(Handle *self, PyObject *value, void *unused) {
    u64 word = PyLong_AsUnsignedLongLong(value);
    if (self->s.h && !PyErr_Occurred())
        STORE(self->s.h->role_word, word);
    return PyErr_Occurred() ? -1 : 0;
}

#define FAST(name) {#name, (PyCFunction)(void (*)(void))handle_##name, METH_FASTCALL, NULL}
PyTypeObject HandleType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmstage._core.Handle",
    .tp_basicsize = sizeof(Handle),
    .tp_new = handle_new,
    .tp_dealloc = (destructor)handle_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            FAST(put),
            FAST(put_key),
            FAST(put_many),
            FAST(reserve),
            FAST(reserve_filled),
            FAST(get),
            FAST(peek),
            FAST(get_expected),
            FAST(peek_expected),
            FAST(get_key),
            FAST(peek_key),
            FAST(get_batch),
            FAST(close),
            FAST(clear),
            FAST(begin_producing),
            FAST(notifier),
            FAST(shown),
            FAST(snapshot),
            FAST(check),
            FAST(detach),
            FAST(mark_unlinked),
            FAST(lease),
            FAST(lease_batch),
            FAST(subscribe),
            FAST(get_next),
            FAST(discard),
            FAST(withdraw),
            FAST(key_state),
            FAST(keys),
            FAST(lease_key),
            FAST(replace_key),
            FAST(reserve_replacing),
            FAST(is_readable),
            FAST(begin_consuming),
            FAST(add_to_counter),
            FAST(join_run),
            FAST(unlock_name),
            FAST(reserve_unguarded),
            {0},
        },
    .tp_members = (PyMemberDef[]){{"fd", T_INT, offsetof(Handle, s.fd), READONLY, NULL},
                                  {"is_patient", T_BOOL, offsetof(Handle, s.is_patient), 0, NULL},
                                  {"ignores_lost", T_BOOL, offsetof(Handle, s.ignores_lost), 0, NULL},
                                  {"receipts", T_OBJECT, offsetof(Handle, receipts), 0, NULL},
                                  {0}},
    .tp_getset = (PyGetSetDef[]){{"unlinked", (getter)get_unlinked, NULL, NULL, NULL},
                                 {"role_word", (getter)get_role_word, (setter)set_role_word, NULL, NULL},
                                 {0}},
};
