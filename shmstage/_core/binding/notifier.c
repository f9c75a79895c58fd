/* `_core.Notifier`: the one semaphore that wakes all the waiters of an event loop. It gets its ticket at the first
 * critical section of one of them, so that making it never waits. */
#include "binding.h"

METHOD(notifier) {
    return self->state ? raise_status(self, self->state, NULL) : (PyObject *)hold_new(self, &NotifierType);
}

static PyObject *listen(Hold *notifier, PyObject *intervals) {
    Ticket *t = notifier->ticket;
    long posts = 0;
    u64 duration = PyLong_AsUnsignedLongLong(intervals) * POLL_INTERVAL;
    PyThreadState *thread = PyEval_SaveThread();
    if (t)
        posts = os_sleep_on(&t->semaphore, duration);
    else
        os_sleep(10 * MILLISECOND);
    while (posts && sem_trywait(&t->semaphore) == 0)
        posts++;
    PyEval_RestoreThread(thread);
    /* wait_queue_wake_all wakes any number of them with one post, and marks the notifier. */
    return PyLong_FromLong(posts && atomic_exchange(&t->woken, 0) ? INT_MAX : posts);
}

static PyObject *new_waiter(Hold *notifier, PyObject *timeout) {
    Wait w;
    Waiter *waiter = wait_prepare(notifier->handle, &w, timeout) ? PyObject_New(Waiter, &WaiterType) : NULL;
    if (waiter) {
        waiter->wait = w;
        waiter->wait.notifier = (Hold *)Py_NewRef(notifier);
        notifier->waiters++;
    }
    return (PyObject *)waiter;
}

PyTypeObject NotifierType = {
    HOLD_TYPE("Notifier"),
    .tp_methods = (PyMethodDef[]){{"listen", (PyCFunction)listen, METH_O, NULL},
                                  {"new_waiter", (PyCFunction)new_waiter, METH_O, NULL},
                                  {0}},
};
