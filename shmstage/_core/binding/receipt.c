/* `_core.Receipt`: keeps what a read has removed, so that the read can be undone later. It is for a process that reads
 * on behalf of another, which may give up before the answer reaches it. */
#include "binding.h"

#define UNDOING_TIMEOUT (1000 * MILLISECOND) /* for the lock */

typedef struct {
    PyObject_HEAD
    Hold *view;
    Read read;
    u64 mask[MASK_WORDS];
} Receipt;

bool receipt_keep(Hold *view, const Read *read) {
    Receipt *receipt = PyObject_New(Receipt, &ReceiptType);
    if (!receipt)
        return false;
    receipt->view = (Hold *)Py_NewRef(view);
    receipt->read = *read;
    receipt->read.selection.mask = receipt->mask;
    for (u64 i = 0; i < mask_words(&view->handle->s); i++)
        receipt->mask[i] = read->selection.mask[i];
    bool kept = !PyList_Append(view->handle->receipts, (PyObject *)receipt);
    Py_DECREF(receipt);
    return kept;
}

static PyObject *undo(Receipt *receipt, PyObject *unused) {
    Hold *view = receipt->view;
    if (!view)
        Py_RETURN_NONE;
    receipt->view = NULL;
    call_undo_read(view->handle, &(Wait){.timeout = UNDOING_TIMEOUT, .owner = view->owner}, &receipt->read, NULL);
    Py_DECREF(view);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static void dealloc(Receipt *receipt) {
    Py_XDECREF(receipt->view);
    PyObject_Free(receipt);
}

PyTypeObject ReceiptType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmstage._core.Receipt",
    .tp_basicsize = sizeof(Receipt),
    .tp_dealloc = (destructor)dealloc,
    .tp_methods = (PyMethodDef[]){{"undo", (PyCFunction)undo, METH_NOARGS, NULL}, {0}},
};
