/* `_core.Region`: the base of one array that shows a record without a copy. It keeps the record's View, and the
 * array's position in an alias. */
#include "binding.h"

enum { COPIES_AFTER_A_WRITE = 64 }; /* a page that a write copies costs many times what memcpy would take for it */

typedef struct {
    PyObject_HEAD
    Hold *view;
    Alias *alias;
    char *start;
    u64 length, faults_before;
} Region;

PyObject *region_new(Hold *view, const char *payload, u64 nbytes, char **data) {
    Handle *self = view->handle;
    Region *region = PyObject_New(Region, &RegionType);
    if (!region)
        return NULL;
    u64 offset = OFFSET(&self->s, payload), before = view->is_shared ? offset % os_page() : 0;
    region->faults_before = alias_faults_seen();
    region->view = (Hold *)Py_NewRef(view);
    region->length = view->is_shared ? round_up(before + MAX(nbytes, 1), os_page()) : nbytes;
    region->start = (view->is_shared ? alias_take_private : alias_take_shared)(self, offset - before, region->length,
                                                                               &region->alias);
    if (!region->start) {
        Py_DECREF(region);
        Py_RETURN_NONE;
    }
    *data = region->start + before;
    return (PyObject *)region;
}

static void dealloc(Region *region) {
    Handle *self = region->view->handle;
    if (region->start && alias_give_back(region->alias, region->start, region->length, region->faults_before))
        self->copies_due = COPIES_AFTER_A_WRITE;
    Py_DECREF(region->view);
    PyObject_Free(region);
}

PyTypeObject RegionType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmstage._core.Region",
    .tp_basicsize = sizeof(Region),
    .tp_dealloc = (destructor)dealloc,
    .tp_as_buffer = &writable_buffer,
};
