/* The binding of the engine to Python. _core.pyi describes what it offers. Each file calls only those above it here.
 *
 * The lock is only ever taken with the GIL held, and no Python code runs under it. So the threads of a process need no
 * lock of their own. A function that returns false, NULL or ST_RAISED has set a Python exception.
 *
 * Python can run in any callback, in any check for signals, and whenever a container object is allocated or dropped. It
 * may then detach the handle, change the caller's values, or fork, after which the call goes on in the child too. So a
 * call counts among the handle's `users`, owns a reference to all that it reads, and uses a record only through a Hold
 * or while its Wait's `owner` is still the handle's. */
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

#include "engine/engine.h"
#include "python_points.h"

_Static_assert(sizeof(npy_intp) == sizeof(i64), "shmstage needs a 64-bit platform");

#define FOREVER (UINT64_MAX / 2)
#define SHORT_PATIENCE (10 * MILLISECOND) /* for a lock that is wanted only to save memory */
#define RELEASE_GIL_BYTES (64 * KIB)      /* a shorter copy costs less than taking the GIL back */
/* A blank to copy. On x86 that is several times faster than the string instruction which would clear the struct. */
#define BLANK __attribute__((used)) static
/* A method of Handle. Only our own typed Python calls these, so they do not count their arguments. */
#define METHOD(name) PyObject *handle_##name(Handle *self, PyObject *const *args, Py_ssize_t count)

typedef enum {
    AS_ARRAY,
    AS_TUPLE,
    AS_DICT,
    AS_GIVEN /* there is no schema */,
    AS_NESTED /* Python splits and joins it */
} Structure;
typedef struct {
    PyArray_Descr *dtype;
    PyObject *name;
    const char *padding; /* one item, or NULL for zeros */
    int rank;            /* -1: any */
    i64 dims[RANK_LIMIT];
} Component;

/* The handles of one process share their mapping of a segment, since it takes much address space. */
typedef struct {
    u64 device, inode, checksum; /* which segment it is */
    u64 handles;
    u64 full_at; /* the number of the latest fork that found no slot for its child */
} Mapping;

/* A further mapping of the segment's file, from its start. Readers' arrays point into these, and never into the
 * handle's own mapping, because that could not be made private. */
typedef struct {
    char *start;
    u64 length;
    u64 users;       /* its regions, and the handle until it retires this */
    bool is_retired; /* it is private from then on, and takes no new regions */
    u64 *taken;      /* of one that was made private: a bit for each page that a region has */
} Alias;
enum { PRIVATE_ALIASES = 8 }; /* so many regions can have one page at a time, before they need mappings of their own */

/* `_core.Handle`: one attachment to a segment, with a slot and a descriptor of its own. */
typedef struct Handle {
    PyObject_HEAD
    Segment s;
    Mapping *mapping;
    PyObject *callbacks; /* Python's part: it converts input and words errors */

    PyObject *schema;      /* keeps alive all that the next fields borrow */
    PyObject *dtype_texts; /* from each dtype that Python has approved to its stored text */
    PyObject *text_dtypes; /* the reverse */
    Structure structure;
    Component *components; /* NULL without a schema */
    Py_ssize_t component_count;

    Status state;           /* ST_OK, or why calls are refused */
    u64 users;              /* calls and holds that need the mapping */
    const char *problem;    /* what ST_DAMAGED is about */
    bool verified;          /* its first critical section has checked the segment */
    bool is_in_run;         /* it locks BYTE_IN_RUN */
    bool knows_ml_dtypes;   /* it has decoded such a dtype, so the package is there */
    u64 next_maintenance;   /* when this handle next does its share of the maintenance */
    u64 next_look_for_lost; /* with `ignores_lost`: when it next looks for producers to warn of */
    u64 spin;               /* how long a call spins before it sleeps */
    u64 free_bytes;         /* what the file system had left... */
    u64 free_bytes_at;      /* ...when the heap had this many bytes of pages */

    PyObject *receipts; /* if it is a list, each read that removes something adds a Receipt to it */
    u64 leased;         /* elements, over its open leases */

    Alias *shared_alias;                     /* for records that their reader has to itself */
    Alias *private_aliases[PRIVATE_ALIASES]; /* for records that others may read too */
    int alias_fd;                            /* which they map, or -1. It carries no lock. */
    u64 copies_due; /* so many more shared components are copied, because this reader writes to them */

    struct Hold *holds;         /* all that are alive, for a fork */
    struct Handle *next, *prev; /* among this process's handles, for a fork */
    int child_fd;               /* during a fork: the child's descriptor... */
    u64 child;                  /* ...and its owner id, or else... */
    Status child_state;         /* ...why it has none */
    u64 borrowed;               /* holds that came through a fork with no ticket */
    int lending_fd;             /* carries the lock that keeps their records, or -1 */
} Handle;

/* A ticket that lasts as long as a Python object. The types View, Reservation, Participant, Subscription and Notifier
 * are each one. */
typedef struct Hold {
    PyObject_HEAD
    Handle *handle;
    Ticket *ticket;       /* NULL if it has none yet, or no longer */
    Ticket *child_ticket; /* during a fork */
    Record *record;       /* a View's or Reservation's, which its arrays show */
    bool is_shared;       /* others may read that record too, so no write to those arrays may reach it */
    bool is_open;         /* a Reservation that is neither published nor aborted, or the View of an open lease */
    bool is_borrowed;     /* its record is kept by an ancestor's pinned ticket */
    union {
        u64 waiters; /* a Notifier's */
        u64 leased;  /* elements, in the View of a lease */
        u64 missed;  /* a Subscription's */
    };
    u64 owner; /* our id when it was made. In a forked child it differs. */
    struct Hold *next, *prev;
} Hold;

/* A call that may have to wait. */
typedef struct {
    Call call;
    Want want;           /* what to spin for, and to name in an error */
    u64 timeout;         /* nanoseconds from `began`, or FOREVER */
    u64 began;           /* when it first had to wait, or 0 */
    u64 lock_wait_began; /* when it began to wait for the lock, or 0 */
    u64 owner; /* our id at its last critical section. In a forked child it differs, and the tickets are not ours. */
    bool is_bound;        /* it works on a ticket that it has already, so in a forked child it fails */
    Hold *notifier;       /* its event loop's. With one, it returns ST_WAIT where it would sleep. */
    u64 delay;            /* how long to sleep before the next attempt */
    Ticket *written;      /* the reservation of a put that has copied its element and is yet to publish it */
    u64 rows_done;        /* of a put_many */
    bool outlasts_detach; /* it goes on waiting for the lock after its handle has detached */
    bool has_warned;      /* that it waits only for its own handle's leases */
} Wait;

/* `_core.Waiter`: the Wait of an asyncio call, which lasts from one attempt to the next. */
typedef struct {
    PyObject_HEAD
    Wait wait;
} Waiter;

/* mapping.c */
extern Handle *joined_handles;
bool mapping_open(Handle *self, int fd, bool whole); /* on failure errno is set, and no exception */
void mapping_enrol(Handle *self);                    /* in `joined_handles` */
void mapping_close(Handle *self);
void mapping_stop_borrowing(Handle *self); /* unless it still has borrowed holds */
void mapping_unuse(Handle *self);          /* undoes `users++`. The last user of a detached handle closes it. */
static inline Status usable(const Handle *self) {
    return self->state ? self->state : LOAD(self->s.h->unlinked) ? ST_UNLINKED : ST_OK;
}

/* locking.c */
Status run_locked(Handle *self, Wait *w, Operation *operation, void *argument);
bool lock_if_free(Handle *self);            /* raises nothing. On success the caller calls lock_release. */
bool lock_soon(Handle *self, u64 patience); /* likewise. It sleeps with the GIL held. */
void let_go(Handle *self, Ticket *t);       /* releases a ticket now, or leaves that to the next holder */
/* Looks for dead peers. Returns whether there is something to clean up. */
bool sweep(Handle *self, bool even_if_recent);
void purge(Handle *self, u64 duration); /* gives back the pages of retired blocks */
void maintain(Handle *self);
/* Says whether this process is exiting normally. Until its next call, no handle's end counts as a death. */
PyObject *note_exit(PyObject *module, PyObject *exits);
bool reclaim(Handle *self); /* gives back every page that is not in use. False if a busy lock cut that short. */
/* Gives back what nobody can use, if no call will come to do so. `stays` is whether this handle keeps its mapping. */
void reclaim_if_deserted(Handle *self, bool stays);

/* call.c. `patience` is None, a number of seconds, or a Waiter. */
extern PyTypeObject WaiterType;
extern PyObject *WouldBlock;
static inline u64 nanoseconds(double seconds) { return seconds < 1e9 ? (u64)(seconds * 1e9) : FOREVER; }
bool wait_prepare(Handle *self, Wait *w, PyObject *timeout);
Wait *call_begin(Handle *self, Wait *own, PyObject *patience);      /* unless it fails, call_end must follow */
Wait *call_begin_read(Handle *self, Wait *own, PyObject *patience); /* likewise */
bool call_on_fast_path(Handle *self, Wait *w, Shortcut *shortcut, void *argument); /* if it fails, call_drive is next */
Status call_drive(Handle *self, Wait *w, Operation *operation, void *argument);
PyObject *call_end(Handle *self, Wait *w, Status status, PyObject *result); /* raises `status`, or returns `result` */
PyObject *call_simply(Handle *self, PyObject *patience, Operation *operation, void *argument); /* all three */
/* For a read that has taken its records but cannot return them. The exception that says why stays set. */
/* `subscription` is the one that has read them, or NULL. */
void call_undo_read(Handle *self, const Wait *w, Read *read, const Hold *subscription);
void call_withdraw(Handle *self, Wait *w); /* leaves the wait queue, and gives up its reservation */
PyObject *raise_status(Handle *self, Status status, const Wait *w);
PyObject *raise_too_old(Handle *self, const char *call);
bool require_format_2(Handle *self, const char *call);

/* hold.c */
extern PyTypeObject ViewType;
extern PyBufferProcs writable_buffer; /* for the base of an array */
Hold *hold_new(Handle *self, PyTypeObject *type);
Hold *hold_view(Handle *self, Ticket *t); /* on success it takes over the ticket */
void hold_dealloc(PyObject *hold);
#define HOLD_TYPE(name)                                                                                                \
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shmstage._core." name, .tp_basicsize = sizeof(Hold),                     \
                                .tp_dealloc = hold_dealloc

/* alias.c. These raise nothing, and return NULL where there is no descriptor or address space for a mapping. */
char *alias_take_shared(Handle *self, u64 offset, u64 length, Alias **alias);
/* Whole pages, which show the file until they are written to. `alias` is set to NULL if they are a mapping by
 * themselves. */
char *alias_take_private(Handle *self, u64 offset, u64 length, Alias **alias);
/* Drops what has been written there. Returns whether that was more than a few of the pages. */
bool alias_give_back(Alias *alias, char *start, u64 length, u64 faults_before);
u64 alias_faults_seen(void); /* that argument, as it is when the pages are taken */
/* The rest of these take whole pages. A mapping that is alone belongs to one array, or to one reservation. */
char *alias_map_private_alone(Handle *self, u64 offset, u64 length);
char *alias_map_shared_alone(Handle *self, u64 offset, u64 length, bool *is_moved);
void alias_move_back(Handle *self, char *start, u64 offset, u64 length); /* the page tables of one that `is_moved` */
void alias_unmap_alone(char *start, u64 length);
bool alias_make_private(Handle *self, char *start, u64 offset, u64 length); /* in place */
void aliases_before_fork(Handle *self);
void aliases_after_fork(void); /* in the child */
void aliases_close(Handle *self);

/* region.c */
extern PyTypeObject RegionType;
/* The base of one array that shows these bytes of a View's record, at `data`. Returns None if they must be copied. */
PyObject *region_new(Hold *view, const char *payload, u64 nbytes, char **data);

/* participant.c and notifier.c */
extern PyTypeObject ParticipantType, NotifierType;
METHOD(begin_producing);
METHOD(begin_consuming);
METHOD(notifier);

/* lease.c */
extern PyTypeObject LeaseType;
/* Makes the Lease of a read, whose ticket `view` has. `terms` is (the class, what it keeps alive). It takes over
 * `element`. If that is NULL or this fails, the elements go back. */
PyObject *lease_open(Hold *view, const Read *read, PyObject *element, PyObject *const *terms);
void leases_return(Handle *self);

/* subscription.c */
extern PyTypeObject SubscriptionType;
METHOD(subscribe);
Status subscription_state(const Hold *subscription); /* ST_OK, or why it has no ticket */
void subscriptions_end(Handle *self);

/* receipt.c */
extern PyTypeObject ReceiptType;
bool receipt_keep(Hold *view, const Read *read);

/* readiness.c */
METHOD(is_readable);

/* scalars.c. The first two fail, perhaps with no exception, for a value that is not plainly of that dtype. */
bool number_pack(PyObject *value, PyArray_Descr *dtype, u64 *bits);
PyObject *string_pack(PyObject *value, const PyArray_Descr *dtype); /* its payload, as bytes */
bool is_one_string(const Record *r, const Field *f);
PyObject *string_unpack(PyObject *empty, const Record *r, const Field *f); /* it takes over that array, and fills it */

/* plain.c */
PyObject *pack_plain(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* tensor.c. Until Python has called the first, nothing is a tensor. */
PyObject *learn_tensor_type(PyObject *module, PyObject *const *args, Py_ssize_t count);
bool is_tensor(PyObject *value);                            /* and of no subclass */
PyObject *tensor_array(PyObject *module, PyObject *tensor); /* None if its values are not those in its memory */
PyObject *tensor_behind(PyObject *array);                   /* the base of one that views a tensor, or NULL */
bool tensor_is_in_place(PyObject *base);                    /* fails if it has been resized since */
PyObject *bytes_around(PyObject *module, PyObject *args);

/* source.c: the caller's values */
typedef struct {
    PyObject *owner;      /* the array; for strings, their payload, or from Python a list with that of each row */
    PyArray_Descr *dtype; /* without a schema, we own a reference */
    PyObject *text;       /* of the dtype, where there is no schema */
    const char *data;     /* NULL if NumPy has to convert it, or if it is only reserved */
    u64 nbytes;
    u64 offset; /* of its payload, in the record */
    u64 scalar; /* `data` points here for a Python number */
    uint16_t index;
    bool variable;
    int rank;
    i64 dims[RANK_LIMIT];
} Source;
typedef struct {
    Handle *handle;
    Source *sources; /* one for each component */
    Py_ssize_t count;
    u64 rows;       /* how many elements they hold, which is 1 except in put_many */
    uint32_t flags; /* RECORD_... */
    u64 mask[MASK_WORDS];
    Source first_sources[8];
} Element;
/* After either of these two has succeeded, call element_clear. */
bool element_read(Element *e, Handle *self, PyObject *values, PyObject *indices, bool many);
bool element_adopt(Element *e, Handle *self, PyObject *sources); /* from Python's checked list */
void element_select_row(Element *e, u64 row);
void element_clear(Element *e);
void mask_read(const Handle *self, PyObject *indices, u64 *mask); /* None is every component */
bool key_read(Handle *self, PyObject *key, i64 *value);

/* arrays.c: records as arrays */
typedef enum { COPY_NEVER, COPY_ALWAYS, COPY_SMALL } Copying;
PyObject *field_copy(Handle *self, const Record *r, const Field *f);
PyObject *field_at(Handle *self, const Field *f, char *data, PyObject *base);     /* an array that `base` keeps valid */
PyObject *arrays_of(Handle *self, const Read *read, Hold *view, Copying copying); /* a tuple */
PyObject *structured(const Handle *self, PyObject *arrays, bool single);          /* it takes over `arrays` */

/* put.c */
METHOD(put);
METHOD(put_key);
METHOD(replace_key);
METHOD(put_many);
Status reserve_element(Handle *self, Wait *w, Element *e, Insert *in); /* sets `in->reservation` */
Status write_large(Record *r, const Element *e);
Operation publish_own;

/* reservation.c */
extern PyTypeObject ReservationType;
void reservations_disconnect(Handle *self); /* from now on no write to their arrays reaches a record */
METHOD(reserve);
METHOD(reserve_replacing);
METHOD(reserve_unguarded);
METHOD(reserve_filled);

/* get.c */
METHOD(get);
METHOD(peek);
METHOD(get_expected);
METHOD(peek_expected);
METHOD(get_key);
METHOD(peek_key);
METHOD(lease);
METHOD(lease_key);
METHOD(get_next);

/* ---- keys.c ---- */

METHOD(discard);
METHOD(withdraw);
METHOD(key_state);
METHOD(keys);

/* batch.c */
METHOD(get_batch);
METHOD(lease_batch);
PyObject *pad_rows_into(PyObject *module, PyObject *args);

/* report.c */
METHOD(shown);
METHOD(snapshot);
METHOD(check);

/* byte_lock.c */
extern PyTypeObject ByteLockType;
void byte_locks_disown(void); /* in a forked child */

/* fork.c */
bool fork_watch(void);

/* handle.c */
extern PyTypeObject HandleType;

/* direct.c */
extern PyTypeObject DirectType;
PyObject *direct_put(PyObject *module, PyObject *function);
PyObject *direct_get(PyObject *module, PyObject *function);
