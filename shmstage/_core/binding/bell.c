/* `_core.Bell`: the one semaphore that wakes all the waiters of an event loop. It gets its ticket at the first visit of
 * one of them, so that making it never waits. */
#include "binding.h"

METHOD(bell) { return self->state ? raise_status(self, self->state, NULL) : (PyObject *)hold_new(self, &BellType); }

static PyObject *listen(Hold *bell, PyObject *unused) {
    Ticket *t = bell->ticket;
    bool posted = false;
    PyThreadState *thread = PyEval_SaveThread();
    if (t)
        posted = os_sleep_on(&t->semaphore, POLL_INTERVAL);
    else
        os_sleep(10 * MILLISECOND);
    while (posted && sem_trywait(&t->semaphore) == 0) {
    }
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(posted);
}

static PyObject *new_waiter(Hold *bell, PyObject *timeout) {
    Wait w;
    Waiter *waiter = wait_prepare(bell->handle, &w, timeout) ? PyObject_New(Waiter, &WaiterType) : NULL;
    if (waiter) {
        waiter->wait = w;
        waiter->wait.bell = (Hold *)Py_NewRef(bell);
    }
    return (PyObject *)waiter;
}

PyTypeObject BellType = {
    HOLD_TYPE("Bell"),
    .tp_methods = (PyMethodDef[]){{"listen", (PyCFunction)listen, METH_NOARGS, NULL},
                                  {"new_waiter", (PyCFunction)new_waiter, METH_O, NULL},
                                  {0}},
};
