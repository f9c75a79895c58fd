/* What the binding's files share. The lock is only ever taken with the GIL held, and no Python code
 * runs under it, so the threads of a process need no lock of their own. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL shmstage_numpy
#ifndef BINDING_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "engine.h"

_Static_assert(sizeof(npy_intp) == sizeof(i64), "shmstage needs a 64-bit platform");

#define FOREVER (UINT64_MAX / 2)
#define RELEASE_GIL_BYTES (64 * KIB) /* a shorter copy costs less than taking the GIL back */
#define METHOD(name) PyObject *name(Handle *self, PyObject *const *args, Py_ssize_t count)

typedef enum { AS_ARRAY, AS_TUPLE, AS_DICT, AS_GIVEN } Structure;
typedef struct {
    PyArray_Descr *dtype;
    PyObject *name;
    const char *padding; /* one item, or NULL for zeros */
    int rank;            /* -1: any */
    i64 dims[RANK_LIMIT];
} Component;

/* `_core.Segment`: one attachment, with its own slot, descriptor and mapping. */
typedef struct Handle {
    PyObject_HEAD
    Segment s;
    PyObject *rules; /* converts input and words errors; see _core.pyi */
    PyObject *layout, *dtype_texts, *text_dtypes;
    Structure structure;
    Component *components;
    Py_ssize_t component_count;
    Status state;        /* ST_OK, or why calls are refused */
    u64 users;           /* calls and holds that need the mapping */
    const char *problem; /* what ST_DAMAGED is about */
    bool verified, knows_ml_dtypes;
    u64 next_upkeep, spin;
    u64 free_bytes, free_bytes_at; /* of the file system, when this much was committed here */
    struct Hold *holds;
    struct Handle *next, *prev;
    int child_fd; /* set only across a fork */
    u64 child;
} Handle;

/* `_core.Hold`: a ticket that lives as long as a Python object. It is the base of every view. */
typedef struct Hold {
    PyObject_HEAD
    Handle *handle;
    Ticket *ticket, *child_ticket;
    Record *record;
    bool writable, reserving;
    struct Hold *next, *prev;
} Hold;

/* One call's patience and its place in line. */
typedef struct {
    Call call;
    Want want;             /* what to poll for, and to name in an error */
    u64 patience, began;   /* the clock starts at the first delay */
    u64 lock_since, owner; /* `owner` tells a forked child that the place is not its own */
    Hold *bell;            /* an event loop's: the call returns ST_WAIT where it would sleep */
    Ticket *written;       /* a put's reservation, until it commits or the call is withdrawn */
    u64 delay, rows_done;
    bool outlasts_detach;
} Wait;

/* `_core.Waiter`: a Wait that outlasts one attempt. It is passed as the timeout. */
typedef struct {
    PyObject_HEAD
    Wait wait;
} Waiter;

extern PyTypeObject HandleType, HoldType, WaiterType;
extern PyObject *WouldBlock;

/* py_visit.c */
typedef Status (*Operation)(Segment *, Call *, void *);
Status visit(Handle *self, Wait *w, Operation operation, void *argument);
bool visit_if_free(Handle *self);
void let_go(Handle *self, Ticket *t);
bool sweep(Handle *self, bool even_if_recent);
void purge(Handle *self, u64 duration);
void upkeep(Handle *self);
bool reclaim(Handle *self);
static inline Status usable(const Handle *self) {
    return self->state ? self->state : LOAD(self->s.h->unlinked) ? ST_UNLINKED : ST_OK;
}

/* py_call.c */
bool wait_prepare(Handle *self, Wait *w, PyObject *timeout);
Wait *call_begin(Handle *self, Wait *own, PyObject *timeout);
Status call_drive(Handle *self, Wait *w, Operation operation, void *argument);
void call_withdraw(Handle *self, Wait *w);
PyObject *call_end(Handle *self, Wait *w, Status status, PyObject *result);
PyObject *call_simply(Handle *self, PyObject *timeout, Operation operation, void *argument);
PyObject *raise_status(Handle *self, Status status, const Wait *w);

/* py_source.c */
typedef struct {
    PyObject *owner; /* the array, or a list of encoded payloads, one per row */
    PyArray_Descr *dtype;
    PyObject *text;   /* of the dtype, where there is no schema */
    const char *data; /* NULL if NumPy has to convert it, or if nothing is copied */
    u64 nbytes, offset, scalar;
    uint16_t index;
    bool variable;
    int rank;
    i64 dims[RANK_LIMIT];
} Source;
typedef struct {
    Handle *handle;
    Source *sources;
    Py_ssize_t count;
    u64 rows;
    uint32_t flags;
    u64 mask[MASK_WORDS];
    Source first_sources[8];
} Element;
bool element_read(Element *e, Handle *self, PyObject *values, PyObject *indices, bool many);
bool element_adopt(Element *e, Handle *self, PyObject *parts);
void element_select_row(Element *e, u64 row);
void element_clear(Element *e);
void mask_read(const Handle *self, PyObject *indices, u64 *mask);
bool key_read(Handle *self, PyObject *key, i64 *value);

/* py_insert.c */
METHOD(handle_put);
METHOD(handle_put_many);
METHOD(handle_reserve);
PyObject *hold_commit(Hold *hold, PyObject *timeout);

/* py_take.c */
PyObject *field_copy(Handle *self, const Record *r, const Field *f);
PyObject *field_view(Hold *hold, const Record *r, const Field *f);
PyObject *structured(const Handle *self, PyObject *arrays, bool single);
METHOD(handle_get);

/* py_batch.c */
METHOD(handle_get_batch);

/* py_hold.c */
Hold *hold_new(Handle *self);
METHOD(handle_produce);
METHOD(handle_bell);

/* py_fork.c */
bool fork_watch(void);
void fork_enrol(Handle *self);
void fork_forget(Handle *self);

/* py_report.c */
METHOD(handle_snapshot);
METHOD(handle_check);
METHOD(handle_shown);

/* py_handle.c */
void handle_unuse(Handle *self);
