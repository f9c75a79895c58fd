/* `_core.ByteLock`: an exclusive lock on one byte of a file, which no forked child keeps. A child would otherwise hold
 * it on after its parent's death. This is C because no fork may come between opening a descriptor and listing it. */
#include "binding.h"

#include <fcntl.h>
#include <unistd.h>

typedef struct ByteLock {
    PyObject_HEAD
    int fd; /* of its own; -1 unless it has the lock */
    u64 byte;
    struct ByteLock *next;
} ByteLock;

static ByteLock *held;

static PyObject *release(ByteLock *lock, PyObject *unused) {
    ByteLock **link = &held;
    while (*link && *link != lock)
        link = &(*link)->next;
    if (*link) {
        *link = lock->next;
        os_lock_byte(lock->fd, lock->byte, F_UNLCK); /* a spawned child has a copy of the descriptor until its exec */
        close(lock->fd);
        lock->fd = -1;
    }
    Py_RETURN_NONE;
}

static void byte_lock_dealloc(ByteLock *lock) {
    Py_DECREF(release(lock, NULL));
    PyObject_Free(lock);
}

/* (fd, byte). It raises BlockingIOError if another has the lock. */
static PyObject *byte_lock_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    int fd;
    unsigned long long byte;
    ByteLock *lock = PyArg_ParseTuple(args, "iK", &fd, &byte) ? PyObject_New(ByteLock, type) : NULL;
    if (!lock)
        return NULL;
    lock->byte = byte;
    if ((lock->fd = os_reopen(fd)) >= 0 && !os_lock_byte(lock->fd, lock->byte, F_WRLCK)) {
        lock->next = held;
        return (PyObject *)(held = lock);
    }
    int error = errno;
    if (lock->fd >= 0)
        close(lock->fd);
    Py_DECREF(lock);
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

void byte_locks_disown(void) {
    for (; held; held = held->next) {
        close(held->fd);
        held->fd = -1;
    }
}

PyTypeObject ByteLockType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmstage._core.ByteLock",
    .tp_basicsize = sizeof(ByteLock),
    .tp_new = byte_lock_new,
    .tp_dealloc = (destructor)byte_lock_dealloc,
    .tp_methods = (PyMethodDef[]){{"release", (PyCFunction)release, METH_NOARGS, NULL}, {0}},
};
