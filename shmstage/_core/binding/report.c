/* Looking at a segment. A handle without a slot changes nothing. This is C because its loads must be atomic. */
#include "binding.h"

#include <sys/mman.h>
#include <sys/stat.h>

enum { BRIEF_LIMIT = 8 };

/* The counts that are shown may be stale if a peer has died with a claim, a lease, a subscription or the lock. Cleaning
 * up corrects them. */
static void refresh(Handle *self, bool thorough) {
    Segment *s = &self->s;
    u64 holder = LOAD(s->h->lock);
    bool depends_on_readers = s->h->claimed || EXTENDED(s, leased) || (s->storage->is_broadcast && s->h->count);
    if (!s->me ||
        !(thorough || depends_on_readers || LOAD(s->h->needs_cleanup) || (holder && !peer_is_alive(s, holder))))
        return;
    sweep(self, true);
    maintain(self);
}

/* (thorough) -> (size, incomplete size, closed) */
METHOD(shown) {
    Status status = usable(self);
    if (status)
        return raise_status(self, status, NULL);
    refresh(self, args[0] == Py_True);
    Header *h = self->s.h;
    return Py_BuildValue("KKO", counts_now(&self->s).size, LOAD(h->shown.incomplete),
                         LOAD(h->shown.closed) ? Py_True : Py_False);
}

static void append(PyObject **list, PyObject *item) {
    if (!*list || !item || PyList_Append(*list, item))
        Py_CLEAR(*list);
    Py_XDECREF(item);
}

/* What a snapshot has seen of the tickets. They are copied first, because no Python may run during a scan. */
typedef struct {
    Ticket *listed; /* leases, and those of the kinds that have a list */
    u64 count, room, views;
    uint32_t views_by_slot[PEER_LIMIT];
    bool is_out_of_memory;
} Tickets;

static void note_ticket(const Segment *s, Tickets *seen, const Ticket *t) {
    u64 kind = t->kind;
    seen->views += kind_is_view(kind);
    bool is_given_up =
        !kind_outlasts_owner(kind) && LOAD(t->outcome) & (OUTCOME_ABANDONED | OUTCOME_ABORTED | OUTCOME_ACKED);
    is_given_up |= kind == TICKET_LEASE && OFFSET(s, t) == fast_path_acked(s);
    if (kind_is_view(kind) && !is_given_up && t->owner == LOAD(peer_of(s, t->owner)->owner))
        seen->views_by_slot[t->owner % PEER_LIMIT]++;
    if (kind == TICKET_FREE || !(ticket_list(s, kind) || kind == TICKET_LEASE) || is_given_up || seen->is_out_of_memory)
        return;
    Ticket *grown =
        seen->count < seen->room ? seen->listed : realloc(seen->listed, (seen->room += seen->room + 4) * sizeof *t);
    if ((seen->is_out_of_memory = !grown))
        return;
    seen->listed = grown;
    memcpy(&grown[seen->count], t, sizeof *t);
    grown[seen->count++].kind = kind;
}

static Tickets all_tickets(const Segment *s) {
    Tickets seen = {0};
    Ticket *t;
    u64 limit = slabs_begin_scan(s);
    FOR_TICKETS_BELOW(s, t, limit)
    note_ticket(s, &seen, t);
    slabs_end_scan(s, limit);
    return seen;
}

/* The lists may change under us, so each step is checked. */
static Tickets first_tickets(const Segment *s) {
    Tickets seen = {0};
    for (u64 kind = TICKET_FREE + 1; kind < TICKET_KINDS; kind++) {
        u64 offset = ticket_list(s, kind) ? ticket_list(s, kind)->first : 0;
        for (unsigned left = BRIEF_LIMIT; left && offset && slab_of(s, offset, KEPT_SLABS) < KEPT_SLABS; left--) {
            const Ticket *t = AT(s, offset);
            if (t->kind != kind)
                break;
            note_ticket(s, &seen, t);
            offset = t->next;
        }
    }
    return seen;
}

/* Past `limit` it only counts the slots that are taken, without asking the kernel about each. */
static PyObject *live_peers(const Segment *s, const Tickets *seen, Py_ssize_t limit, u64 *unlisted, u64 *died) {
    PyObject *peers = PyList_New(0);
    for (Peer *peer = s->h->peers; peers && peer < s->h->peers + MIN(LOAD(s->h->peers_used), PEER_LIMIT); peer++) {
        u64 owner = LOAD(peer->owner);
        if (owner & PEER_LIVE && PyList_GET_SIZE(peers) == limit)
            *unlisted += !peer->detached;
        else if (owner & PEER_LIVE && peer_is_alive(s, owner))
            append(&peers,
                   Py_BuildValue("{sKsIsIsIsI}", "owner", owner, "pid", peer->pid, "pid_namespace", peer->pid_namespace,
                                 "detached", peer->detached, "views", seen->views_by_slot[owner % PEER_LIMIT]));
        else if (owner & PEER_LIVE)
            *died += peer->is_active && !peer->detached && LOAD(peer->owner) == owner;
    }
    return peers;
}

static PyObject *describe_ticket(const Ticket *t, u64 now) {
    u64 kind = t->kind, since = t->since, traceback = kind_outlasts_owner(kind) ? t->traceback : 0;
    /* clang-format off */
    return Py_BuildValue("{sK sK sK sK sK sL sL sK sK sK sK}",
                         "kind", kind,
                         "flags", t->flags,
                         "owner", t->owner,
                         "elements", t->elements,
                         "next_bytes", t->next_bytes,
                         "key_or_position", (long long)t->key,
                         "pid", (long long)t->pid,
                         "since_ns", since,
                         "waited_ns", now > since ? now - since : 0,
                         "traceback_offset", traceback + LINE,
                         "traceback_length", traceback ? t->traceback_length : 0);
    /* clang-format on */
}

static PyObject *describe_tickets(const Tickets *seen) {
    PyObject *tickets = seen->is_out_of_memory ? PyErr_NoMemory() : PyList_New(0);
    for (u64 i = 0, now = os_now(); tickets && i < seen->count; i++)
        append(&tickets, describe_ticket(&seen->listed[i], now));
    return tickets;
}

/* (brief). A brief one has only the first few peers and tickets of each kind, and counts no views. */
METHOD(snapshot) {
    const Segment *s = &self->s;
    struct stat file;
    if (!s->h || fstat(s->fd, &file) || file.st_ino != self->mapping->inode)
        return raise_status(self, self->state ? self->state : ST_NO_DESCRIPTOR, NULL);
    Header *h = s->h;
    /* Any allocation may start a collection, whose finalizers or other threads may detach this handle. */
    self->users++;
    bool brief = args[0] == Py_True;
    Tickets seen = brief ? first_tickets(s) : all_tickets(s);
    u64 unlisted_peers = 0, peers_died = LOAD(h->peers_died);
    PyObject *peers = live_peers(s, &seen, brief ? BRIEF_LIMIT : PEER_LIMIT, &unlisted_peers, &peers_died);
    Counts counts = counts_now(s);
    Activity last = counts_activity(s, counts);
    u64 now = os_now();
    /* clang-format off */
    PyObject *snapshot = Py_BuildValue("{sK sK sK sK sK sK sK sK sK sK sK sK sK sK sK sK sK sK "
                                       "sK sK sK sK sK sK sK sK sK sK sK sK sK sK sK sN sN}",
                                       "size", counts.size,
                                       "incomplete", LOAD(h->shown.incomplete),
                                       "nbytes", counts.nbytes,
                                       "total_in", counts.total_in,
                                       "total_out", counts.total_out,
                                       "bytes_in", counts.bytes_in,
                                       "bytes_out", counts.bytes_out,
                                       "closed", LOAD(h->shown.closed),
                                       "closed_by", h->closed_by,
                                       "closed_at_ns", h->closed_at,
                                       "producers_done", h->producers_done,
                                       "producers_replaced", h->producers_replaced,
                                       "writers_blocked_ns", h->writers_blocked,
                                       "readers_blocked_ns", h->readers_blocked,
                                       "committed_bytes", (u64)file.st_blocks * 512,
                                       "used_bytes", h->used,
                                       "range", h->identity.range,
                                       "lock_holder", lock_holder(s),
                                       "fast_path_puts", fast_path_progress(s, SIDE_PUT).elements,
                                       "fast_path_gets", fast_path_progress(s, SIDE_GET).elements,
                                       "leased", counts_leased(s),
                                       "returned", EXTENDED(s, returned),
                                       "keeps_returning", (u64)counts_keep_returning(s, counts),
                                       "dropped", EXTENDED(s, dropped),
                                       "history", EXTENDED(s, history),
                                       "discards", EXTENDED(s, discards),
                                       "subscriptions_met", EXTENDED(s, subscriptions_met),
                                       "marks", LOAD(h->marks),
                                       "views", seen.views,
                                       "peers_died", peers_died,
                                       "unread_ns", last.read_at && last.read_at < now ? now - last.read_at : 0,
                                       "unmoved_ns", last.moved_at && last.moved_at < now ? now - last.moved_at : 0,
                                       "unlisted_peers", unlisted_peers,
                                       "peers", peers,
                                       "listed", peers ? describe_tickets(&seen) : NULL);
    /* clang-format on */
    free(seen.listed);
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
    copy.journal = copy.h->journals;
    if (rolled_back)
        fast_path_count(&copy);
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
    Status status = run_locked(self, w, check_live, &problem);
    if (status == ST_LOCK_TIMEOUT)
        return call_end(self, w, ST_OK, check_frozen(&self->s));
    return call_end(self, w, status, status ? NULL : Py_BuildValue("z", problem));
}
