/* Looking at a segment. A handle without a slot changes nothing. This is C because its loads must be atomic. */
#include "binding.h"

#include <sys/mman.h>
#include <sys/stat.h>

/* The counts that are shown may be stale if a peer has died with a claim or with the lock. Tidying up corrects them. */
static void refresh(Handle *self, bool thorough) {
    Segment *s = &self->s;
    u64 holder = LOAD(s->h->lock);
    if (!s->me || !(thorough || s->h->claimed || LOAD(s->h->untidy) || (holder && !peer_is_alive(s, holder))))
        return;
    sweep(self, true);
    upkeep(self);
}

/* (thorough) -> (size, incomplete size, closed) */
METHOD(shown) {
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
            append(&peers, Py_BuildValue("{sKsIsIsI}", "owner", owner, "pid", peer->pid, "pid_namespace",
                                         peer->pid_namespace, "detached", peer->detached));
    }
    return peers;
}

static PyObject *describe_ticket(const Ticket *t, u64 kind, u64 now) {
    u64 since = t->since, traceback = kind == TICKET_LOST ? t->traceback : 0;
    /* clang-format off */
    return Py_BuildValue("{sK sK sK sK sL sL sK sK sK}",
                         "kind", kind,
                         "owner", t->owner,
                         "elements", t->elements,
                         "next_bytes", t->next_bytes,
                         "key_or_position", (long long)t->key,
                         "pid", (long long)t->pid,
                         "waited_ns", now > since ? now - since : 0,
                         "traceback_offset", traceback + LINE,
                         "traceback_length", traceback ? t->traceback_length : 0);
    /* clang-format on */
}

static PyObject *listed_tickets(const Segment *s) {
    PyObject *tickets = PyList_New(0);
    u64 now = os_now();
    Ticket *t;
    FOR_TICKETS(s, t) {
        u64 kind = t->kind;
        bool is_given_up = kind != TICKET_LOST && LOAD(t->fate) & (FATE_ABANDONED | FATE_ABORTED);
        if (tickets && kind != TICKET_FREE && ticket_list(s, kind) && !is_given_up)
            append(&tickets, describe_ticket(t, kind, now));
    }
    return tickets;
}

static u64 count_views(const Segment *s) {
    u64 views = 0;
    Ticket *t;
    FOR_TICKETS(s, t)
        views += kind_is_view(t->kind);
    return views;
}

METHOD(snapshot) {
    const Segment *s = &self->s;
    struct stat file;
    if (!s->h || fstat(s->fd, &file))
        return raise_status(self, self->state, NULL);
    Header *h = s->h;
    /* Any allocation may start a collection, whose finalizers or other threads may detach this handle. */
    self->users++;
    /* clang-format off */
    PyObject *snapshot = Py_BuildValue("{sK sK sK sK sK sK sK sK sK sK sK sK sK sK sK sK sK sK sN sN}",
                                       "size", LOAD(h->shown.size),
                                       "incomplete", LOAD(h->shown.incomplete),
                                       "nbytes", LOAD(h->shown.nbytes),
                                       "total_in", LOAD(h->shown.total_in),
                                       "total_out", LOAD(h->shown.total_out),
                                       "bytes_in", h->bytes_in,
                                       "bytes_out", h->bytes_out,
                                       "closed", LOAD(h->shown.closed),
                                       "closed_by", h->closed_by,
                                       "closed_at_ns", h->closed_at,
                                       "producers_done", h->producers_done,
                                       "writers_blocked_ns", h->writers_blocked,
                                       "readers_blocked_ns", h->readers_blocked,
                                       "committed_bytes", (u64)file.st_blocks * 512,
                                       "used_bytes", h->used,
                                       "range", h->identity.range,
                                       "lock_holder", LOAD(h->lock),
                                       "views", count_views(s),
                                       "peers", live_peers(s),
                                       "tickets", listed_tickets(s));
    /* clang-format on */
    mapping_unuse(self);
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
    segment_open(&copy);
    copy.h->extent = size;
    bool rolled_back = journal_roll_back(&copy);
    ticket_count_slab(&copy);
    const char *problem = rolled_back ? check_all(&copy, size) : "journal: an entry is damaged";
    munmap(copy.h, size);
    return Py_BuildValue("z", problem);
}

/* () -> what is wrong, or None. With a slot it checks under the lock, unless a stopped peer keeps that. */
METHOD(check) {
    if (!self->s.me && self->s.h)
        return check_frozen(&self->s);
    const char *problem = NULL;
    Wait own, *w = call_begin(self, &own, Py_None);
    if (!w)
        return NULL;
    w->timeout = 400 * MILLISECOND;
    sweep(self, true);
    Status status = visit(self, w, check_live, &problem);
    if (status == ST_LOCK_TIMEOUT)
        return call_end(self, w, ST_OK, check_frozen(&self->s));
    return call_end(self, w, status, status ? NULL : Py_BuildValue("z", problem));
}
