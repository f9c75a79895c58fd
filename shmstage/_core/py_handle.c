/* `_core.Segment`: mapping a segment, joining it, and leaving. The slot and the mapping outlive
 * `detach` for as long as a view or a call needs them. */
#include "binding.h"

#include <fcntl.h>
#include <structmember.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static void unmap(Handle *self) {
    Segment *s = &self->s;
    fork_forget(self);
    if (s->me)
        peer_leave(s);
    if (s->h)
        munmap(s->h, s->range);
    if (s->fd >= 0)
        close(s->fd);
    s->h = NULL;
    s->fd = -1;
}

void handle_unuse(Handle *self) {
    if (!--self->users && self->state == ST_DETACHED)
        unmap(self);
}

static void handle_dealloc(Handle *self) {
    unmap(self);
    PyMem_Free(self->components);
    Py_XDECREF(self->rules);
    Py_XDECREF(self->layout);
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

/* `layout` keeps alive everything that the handle borrows from it. */
static bool layout_read(Handle *self) {
    PyObject *components;
    if (!(self->layout = PyObject_CallMethod(self->rules, "layout", NULL)) ||
        !PyArg_ParseTuple(self->layout, "iO!O!O", &self->structure, &PyTuple_Type, &components, &PyDict_Type,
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

static bool map(Segment *s, int fd, bool whole) {
    Identity identity;
    struct stat file;
    if (pread(fd, &identity, sizeof identity, 0) != sizeof identity || fstat(fd, &file))
        return false;
    s->range = whole ? identity.range : (u64)file.st_size;
    void *address = mmap(NULL, s->range, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
    s->h = address == MAP_FAILED ? NULL : address;
    if (s->h) /* a core dump would read, and so commit, every page */
        madvise(s->h, s->range, MADV_DONTDUMP);
    return s->h && (s->fd = os_reopen(fd)) >= 0;
}

static bool join(Handle *self) {
    Segment *s = &self->s;
    if (os_lock_byte(s->fd, BYTE_ATTACHED, F_RDLCK))
        return PyErr_SetFromErrno(PyExc_OSError);
    u64 owner = peer_claim(s, s->fd);
    if (!owner)
        return raise_status(self, ST_NO_SLOT, NULL);
    peer_adopt(s, owner);
    fork_enrol(self);
    if (!visit_if_free(self))
        return !self->problem || raise_status(self, ST_DAMAGED, NULL);
    lock_release(s);
    return true;
}

/* (fd, rules, joining). The descriptor has passed `identify`, and stays the caller's. */
static PyObject *handle_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    int fd, joining;
    PyObject *rules;
    Handle *self = PyArg_ParseTuple(args, "iOp", &fd, &rules, &joining) ? (Handle *)type->tp_alloc(type, 0) : NULL;
    if (!self)
        return NULL;
    self->s.fd = -1;
    self->rules = Py_NewRef(rules);
    self->spin = 16 * MICROSECOND;
    if (!map(&self->s, fd, joining))
        PyErr_SetFromErrno(PyExc_OSError);
    else if (!joining || (layout_read(self) && join(self)))
        return (PyObject *)self;
    self->state = ST_DETACHED;
    unmap(self);
    Py_DECREF(self);
    return NULL;
}

static METHOD(handle_detach) {
    Segment *s = &self->s;
    if (self->state == ST_DETACHED)
        Py_RETURN_NONE;
    self->state = ST_DETACHED;
    if (s->me) {
        peer_of(s, s->me)->detached = 1;
        wait_ring_all(s, s->me);
        os_lock_byte(s->fd, BYTE_ROLE, F_UNLCK);
        os_lock_byte(s->fd, BYTE_ATTACHED, F_UNLCK);
        /* The last to leave gives back the idle pages, since nobody else will be there to. */
        if (args[0] == Py_True && !LOAD(s->h->unlinked) && !os_byte_is_locked(s->fd, BYTE_ATTACHED))
            reclaim(self);
    }
    self->users++;
    handle_unuse(self);
    Py_RETURN_NONE;
}

static METHOD(handle_mark_unlinked) {
    if (!self->s.h)
        return raise_status(self, self->state, NULL);
    STORE(self->s.h->unlinked, 1);
    CRASH_POINT();
    wait_ring_all(&self->s, 0);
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

static METHOD(handle_close) { return call_simply(self, args[1], close_stream, args[0]); }
static METHOD(handle_clear) { return call_simply(self, args[0], clear_stream, NULL); }

static PyObject *get_unlinked(Handle *self, void *unused) {
    return PyBool_FromLong(!self->s.h || LOAD(self->s.h->unlinked));
}

static PyObject *get_note(Handle *self, void *unused) {
    return self->s.h ? PyLong_FromUnsignedLongLong(LOAD(self->s.h->note)) : raise_status(self, self->state, NULL);
}

static int set_note(Handle *self, PyObject *value, void *unused) {
    u64 note = PyLong_AsUnsignedLongLong(value);
    if (self->s.h && !PyErr_Occurred())
        STORE(self->s.h->note, note);
    return PyErr_Occurred() ? -1 : 0;
}

#define FAST(name)                                                                                                     \
    { #name, (PyCFunction)(void (*)(void))handle_##name, METH_FASTCALL, NULL }
PyTypeObject HandleType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmstage._core.Segment",
    .tp_basicsize = sizeof(Handle),
    .tp_new = handle_new,
    .tp_dealloc = (destructor)handle_dealloc,
    .tp_methods = (PyMethodDef[]){FAST(put),
                                  FAST(put_many),
                                  FAST(reserve),
                                  FAST(get),
                                  FAST(get_batch),
                                  FAST(close),
                                  FAST(clear),
                                  FAST(produce),
                                  FAST(bell),
                                  FAST(shown),
                                  FAST(snapshot),
                                  FAST(check),
                                  FAST(detach),
                                  FAST(mark_unlinked),
                                  {0}},
    .tp_members = (PyMemberDef[]){{"fd", T_INT, offsetof(Handle, s.fd), READONLY, NULL}, {0}},
    .tp_getset = (PyGetSetDef[]){{"unlinked", (getter)get_unlinked, NULL, NULL, NULL},
                                 {"note", (getter)get_note, (setter)set_note, NULL, NULL},
                                 {0}},
};
