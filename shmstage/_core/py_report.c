/* Looking at a segment. Nothing here waits, and a handle without a slot changes nothing. */
#include "binding.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* What the dead claimed, or committed without showing, must not be reported. */
static void refresh(Handle *self, bool thorough) {
    Segment *s = &self->s;
    u64 holder = LOAD(s->h->lock);
    if (!s->me || !(thorough || s->h->claimed || LOAD(s->h->untidy) || (holder && !peer_is_alive(s, holder))))
        return;
    sweep(self, true);
    upkeep(self);
}

/* (thorough) -> (size, incomplete size, closed) */
METHOD(handle_shown) {
    Status status = usable(self);
    if (status)
        return raise_status(self, status, NULL);
    refresh(self, args[0] == Py_True);
    Header *h = self->s.h;
    return Py_BuildValue("KKO", LOAD(h->shown.size), LOAD(h->shown.incomplete),
                         LOAD(h->shown.closed) ? Py_True : Py_False);
}

static void append(PyObject **list, PyObject *item) {
    if (!*list || !item || PyList_Append(*list, item))
        Py_CLEAR(*list);
    Py_XDECREF(item);
}

static PyObject *live_peers(const Segment *s) {
    PyObject *peers = PyList_New(0);
    for (Peer *peer = s->h->peers; peer < s->h->peers + MIN(LOAD(s->h->peers_used), PEER_LIMIT); peer++) {
        u64 owner = LOAD(peer->owner);
        if (peers && owner & PEER_LIVE && peer_is_alive(s, owner))
            append(&peers, Py_BuildValue("KIII", owner, peer->pid, peer->pid_namespace, peer->detached));
    }
    return peers;
}

/* Read through the descriptor, because the block may be freed meanwhile. */
static PyObject *traceback_of(const Segment *s, const Ticket *t) {
    u64 block = t->block, length = t->kind == TICKET_LOST && block ? MIN(t->bytes, MIB) : 0;
    PyObject *text = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)length);
    if (text && length && pread(s->fd, PyBytes_AS_STRING(text), length, (off_t)(block + LINE)) != (ssize_t)length)
        Py_SETREF(text, PyBytes_FromString(""));
    return text;
}

static PyObject *busy_tickets(const Segment *s) {
    PyObject *tickets = PyList_New(0);
    u64 now = os_now();
    Ticket *t;
    FOR_TICKETS(s, t) {
        u64 kind = t->kind, since = t->since;
        if (tickets && kind != TICKET_FREE && kind < TICKET_LISTS &&
            (kind == TICKET_LOST || !(LOAD(t->fate) & (FATE_ABANDONED | FATE_ABORTED))))
            append(&tickets, Py_BuildValue("KKKKLKN", kind, t->owner, t->slots, t->next_bytes, (long long)t->key,
                                           now > since ? now - since : 0, traceback_of(s, t)));
    }
    return tickets;
}

static u64 count_views(const Segment *s) {
    u64 views = 0;
    Ticket *t;
    FOR_TICKETS(s, t)
        views += t->kind >= TICKET_VIEW && t->kind <= TICKET_BATCH;
    return views;
}

METHOD(handle_snapshot) {
    const Segment *s = &self->s;
    struct stat file;
    if (!s->h || fstat(s->fd, &file))
        return raise_status(self, self->state, NULL);
    Header *h = s->h;
    /* Any allocation may start a collection, whose finalizers or other threads may detach this handle. */
    self->users++;
    PyObject *snapshot =
        Py_BuildValue("KKKKKKKKKKKKKKKKKKNN", LOAD(h->shown.size), LOAD(h->shown.incomplete), LOAD(h->shown.nbytes),
                      LOAD(h->shown.total_in), LOAD(h->shown.total_out), h->bytes_in, h->bytes_out,
                      LOAD(h->shown.closed), h->closed_by, h->closed_at, h->producers_done, h->writers_blocked,
                      h->readers_blocked, (u64)file.st_blocks * 512, h->used, h->identity.range, LOAD(h->lock),
                      count_views(s), live_peers(s), busy_tickets(s));
    handle_unuse(self);
    return snapshot;
}

static Status check_live(Segment *s, Call *call, void *problem) {
    *(const char **)problem = check_all(s, LOAD(s->h->extent));
    return ST_OK;
}

/* For a segment that nobody is changing. The rollback happens in a private copy of its pages. */
static PyObject *check_frozen(const Segment *s) {
    u64 size = MIN(LOAD(s->h->extent), s->range);
    Segment copy = {.h = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, s->fd, 0),
                    .range = s->h->identity.range};
    if (copy.h == MAP_FAILED)
        return PyErr_SetFromErrno(PyExc_OSError);
    copy.h->extent = size;
    bool rolled_back = journal_roll_back(&copy);
    ticket_count_slab(&copy);
    const char *problem = rolled_back ? check_all(&copy, size) : "journal: an entry is damaged";
    munmap(copy.h, size);
    return Py_BuildValue("z", problem);
}

/* () -> what is wrong, or None. With a slot, it checks under the lock, unless that stays taken. */
METHOD(handle_check) {
    if (!self->s.me && self->s.h)
        return check_frozen(&self->s);
    const char *problem = NULL;
    Wait own, *w = call_begin(self, &own, Py_None);
    if (!w)
        return NULL;
    w->patience = 400 * MILLISECOND;
    sweep(self, true);
    Status status = visit(self, w, check_live, &problem);
    if (status == ST_LOCK_TIMEOUT)
        return call_end(self, w, ST_OK, check_frozen(&self->s));
    return call_end(self, w, status, status ? NULL : Py_BuildValue("z", problem));
}
