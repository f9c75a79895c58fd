/* The calls on keys that move no element in or out: dropping one, and looking at what is there. */
#include "binding.h"

typedef struct {
    i64 key;
    bool or_next, was_there, is_leased;
    u64 attempts;
} Query;

/* `args` are (key, patience). */
static bool ask(Handle *self, PyObject *const *args, Operation *operation, Query *query) {
    PyObject *done = key_read(self, args[0], &query->key) ? call_simply(self, args[1], operation, query) : NULL;
    Py_XDECREF(done);
    return done != NULL;
}

static Status discard(Segment *s, Call *call, void *argument) {
    Query *query = argument;
    return discard_key(s, query->key, query->or_next, &query->was_there);
}

/* (key, patience, or_next) -> whether it was there */
METHOD(discard) {
    Query query = {.or_next = args[2] == Py_True};
    bool is_done = require_format_2(self, "discard()") && ask(self, args, discard, &query);
    return is_done ? PyBool_FromLong(query.was_there) : NULL;
}

static Status withdraw(Segment *s, Call *call, void *argument) {
    return key_is_leased(s, ((Query *)argument)->key) ? ST_OK : discard(s, call, argument);
}

/* (key, patience) -> whether it was there and not leased, and so has been dropped */
METHOD(withdraw) {
    Query query = {0};
    return ask(self, args, withdraw, &query) ? PyBool_FromLong(query.was_there) : NULL;
}

static Status look(Segment *s, Call *call, void *argument) {
    Query *query = argument;
    const Record *r = keyed_entry(s, query->key);
    if ((query->was_there = r != NULL)) {
        query->is_leased = record_is_hidden(r);
        query->attempts = r->flags / RECORD_LEASED_ONCE;
    }
    return ST_OK;
}

/* (key, patience) -> (whether it is leased, how often it has been), or None if it is not there */
METHOD(key_state) {
    Query query = {0};
    if (!ask(self, args, look, &query))
        return NULL;
    return query.was_there ? Py_BuildValue("NK", PyBool_FromLong(query.is_leased), query.attempts) : Py_NewRef(Py_None);
}

typedef struct {
    i64 *keys; /* NULL if there was no memory for them */
    u64 count;
} Listing;

static bool note_key(void *record, void *argument) {
    Listing *listing = argument;
    if (!record_is_hidden(record))
        listing->keys[listing->count++] = ((Record *)record)->key;
    return false;
}

static Status list_keys(Segment *s, Call *call, void *argument) {
    Listing *listing = argument;
    if ((listing->keys = malloc((s->h->count + 1) * sizeof(i64))))
        index_search(s, s->h->complete_index, note_key, listing);
    return ST_OK;
}

/* (patience) -> those that can be read, in ascending order */
METHOD(keys) {
    Listing listing = {0};
    PyObject *keys = call_simply(self, args[0], list_keys, &listing);
    if (keys)
        Py_SETREF(keys, listing.keys ? PyList_New((Py_ssize_t)listing.count) : PyErr_NoMemory());
    for (u64 i = 0; keys && i < listing.count; i++) {
        PyObject *key = PyLong_FromLongLong(listing.keys[i]);
        if (key)
            PyList_SET_ITEM(keys, i, key);
        else
            Py_CLEAR(keys);
    }
    free(listing.keys);
    return keys;
}
