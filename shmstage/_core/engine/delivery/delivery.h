/* Delivery: who may insert and read, and when, and what each peer holds. Everything here needs the lock, unless it says
 * otherwise. A function that "may commit" must be called between transactions, which the tests' build asserts. */
#pragma once

#include "engine/storage/storage.h"

#define POLL_INTERVAL STRETCHED(200 * MILLISECOND) /* a sleeper looks for itself this often, which finds the dead */
#define GRACE (40 * MILLISECOND)                   /* later waiters defer to a woken one for this long */
#define LAPSE (POLL_INTERVAL * 5 / 2) /* a waiter that has not looked for this long is absent, and has no share */

/* ---- slab.c ---- */

/* May commit. Makes one ticket_new safe. */
Status ticket_ensure(Segment *s);
/* Makes a slab whose transaction has committed visible. Outside the journal, so call it after every rollback too. */
void ticket_count_slab(Segment *s);
Ticket *slab_take(Segment *s);
void slab_give_back(Segment *s, Ticket *t);
void slabs_shrink(Segment *s);      /* may commit. Frees the late slabs that are not needed. */
void slabs_note_unused(Segment *s); /* may commit. Finds the parts of late slabs that scans can pass over. */

/* The rest of these need no lock. */
static inline u64 slab_tickets(u64 slab) { return (u64)FIRST_SLAB_TICKETS << slab; }
/* Which of the first `slabs` slabs has a ticket at this offset, or `slabs` if none has. */
u64 slab_of(const Segment *s, u64 offset, u64 slabs);
/* It trusts no offset. NULL past the last. */
Ticket *ticket_at(const Segment *s, u64 index);
/* The first index from this one on whose ticket may be in use. */
u64 slabs_skip_unused(const Segment *s, u64 index, u64 limit);
/* Without the lock, call ticket_at only between these two, with an index below what the first returns. */
u64 slabs_begin_scan(const Segment *s);
void slabs_end_scan(const Segment *s, u64 limit);

/* ---- ticket.c ---- */

Ticket *ticket_new(Segment *s, TicketKind kind, u64 record);
/* Moves it to the end of its new kind's list. */
void ticket_become(Segment *s, Ticket *t, TicketKind kind);
/* For a ticket whose records, and its hold on them, have gone back to the storage. It is still to be released. */
void ticket_hand_back(Segment *s, Ticket *t, bool is_batch);
/* Needs no lock. Adds an OUTCOME_..., on which the next holder acts. */
void ticket_decide(Segment *s, Ticket *t, u64 outcome);
/* Needs no lock. Unless it is only lent, the pin is for good. */
void ticket_pin(Ticket *t, bool is_lent);
static inline bool ticket_is_pinned(const Ticket *t) { return LOAD(t->outcome) & OUTCOME_PINNED; }
/* Its owner has abandoned it, or has been found dead. A discard is one too once its owner has detached. */
bool ticket_is_orphan(const Segment *s, const Ticket *t);
/* A waiter that cannot run: it is stopped, or inside a signal handler, or its event loop is not running. */
bool ticket_is_absent(const Segment *s, const Ticket *t, u64 now);

/* NULL for a kind that has no list. */
static inline List *ticket_list(const Segment *s, u64 kind) {
    if (kind < HEADER_LISTS)
        return &s->h->lists[kind];
    u64 index = kind - FIRST_EXTENSION_KIND;
    return s->extension && index < EXTENSION_LISTS ? &s->extension->lists[index] : NULL;
}
static inline Ticket *ticket_first(const Segment *s, TicketKind kind) {
    return (u64)kind < HEADER_LISTS || s->extension ? follow(s, ticket_list(s, kind)->first) : NULL;
}
static inline bool ticket_exists(const Segment *s, TicketKind kind) { return ticket_first(s, kind) != NULL; }
static inline bool kind_outlasts_owner(u64 kind) { return kind == TICKET_LOST || kind == TICKET_LAST_CONSUMER; }
static inline bool kind_waits(u64 kind) {
    return kind == TICKET_WRITER || kind == TICKET_READER || kind == TICKET_WATCHER;
}
static inline bool kind_is_view(u64 kind) { return kind == TICKET_VIEW || kind == TICKET_PEEK || kind == TICKET_BATCH; }
static inline Holders ticket_holders(const Ticket *t) { return t->kind == TICKET_PEEK ? ONE_PEEKER : ONE_HOLDER; }
#define FOR_LIST(s, t, kind) for (Ticket *t = ticket_first(s, kind); t; t = follow(s, t->next))
/* These may pass over free tickets. */
#define FOR_TICKETS_BELOW(s, t, limit)                                                                                 \
    for (u64 i_ = 0; (i_ = slabs_skip_unused(s, i_, limit)) < (limit) && (t = ticket_at(s, i_)); i_++)
#define FOR_TICKETS(s, t) FOR_TICKETS_BELOW(s, t, UINT64_MAX)

/* ---- reservations.c ---- */

static inline u64 reservation_path(i64 key) { return (u64)key * 0x9e3779b97f4a7c15; } /* from the top bit down */
void reservations_add(Segment *s, Ticket *t);
void reservations_remove(Segment *s, Ticket *t);
typedef bool ReservationTest(const Segment *s, const Ticket *t, const void *argument);
/* Whether this key has a reservation that passes the test, which may be NULL. */
bool reservations_any(const Segment *s, i64 key, ReservationTest *test, const void *argument);

/* ---- keys.c: the rules that only keys need. In a ring each says no, or does nothing. ---- */

bool key_is_being_written(const Segment *s, const Arrival *arrival); /* by a live peer's reservation */
bool key_is_discarded(const Segment *s, i64 key);                    /* its next element is to be dropped */
bool key_is_awaited(const Segment *s, i64 key); /* by a discard, or by a get, now or when it timed out */
bool key_is_incomplete(const Segment *s, i64 key);
bool key_has_no_writer(const Segment *s, i64 key); /* none is waiting for room, or has reserved it */
bool key_is_leased(const Segment *s, i64 key);
/* Whether a blocked writer is to pass the limits, because a peer that has left may have owed a reader its key. */
bool keys_are_stalled(const Segment *s);
bool keys_may_overtake(const Segment *s); /* a writer may be able to go though one before it must wait */

/* ---- admission.c ---- */

/* What a call needs in order to go. The fields are those of its ticket. */
typedef struct {
    TicketKind kind; /* TICKET_WRITER, TICKET_READER or TICKET_WATCHER */
    u64 flags, elements, bytes, next_bytes;
    i64 key_or_position;
} Want;
/* What the waiters before it in the wait queue want, in all. */
typedef struct {
    u64 elements, bytes;
    bool is_moving; /* one of them has been woken within GRACE */
} Ahead;
/* ST_OK, ST_WAIT, ST_DEFER, or why the call can never go. It changes nothing. */
Status admission(const Segment *s, const Want *want, Ahead ahead);
/* It is closed, and no insert that began before can still arrive. */
bool stream_has_ended(const Segment *s);

/* ---- claim.c ---- */

void claim_extend(Segment *s); /* may commit */
void claim_release(Segment *s);

/* ---- wait_queue.c ---- */

/* What one call keeps between its critical sections. */
typedef struct {
    Ticket *entry;    /* in the wait queue, once it has joined */
    Ticket *notifier; /* its event loop's, or NULL */
    bool joins;       /* if it must wait, it joins the wait queue; otherwise it is just told so */
    u64 due;          /* when a batch with a max_wait goes as it is; 0 while it has no element */
} Call;
/* May commit. Returns whether the call is admitted, and keeps its entry in the wait queue up to date. With ST_OK no
 * transaction is open. */
Status wait_queue_ask(Segment *s, Call *call, const Want *want);
void wait_queue_leave(Segment *s, Call *call); /* does nothing without an entry */
void wait_queue_remove(Segment *s, Ticket *entry);
void wait_queue_hurry_writers(Segment *s, i64 key); /* may commit. Lets the waiting writers of a key past the limits. */
/* Those who wait in this one, which is ending. */
void wait_queue_wake_subscribers(Segment *s, const Ticket *subscription);
/* May commit. Finds the waiters that can now go. lock_release calls it, and posts their semaphores. */
void wait_queue_wake(Segment *s);
/* Needs no lock. Wakes one peer's waiters, or with 0 everyone's, whether or not they can go. */
void wait_queue_wake_all(Segment *s, u64 owner);

/* ---- lease.c ---- */

u64 lease_count_attempt(Record *r); /* outside the journal. Returns the number of this attempt. */
/* Makes a lease of a ticket that holds what has just been removed. Returns the highest attempt among those elements. */
u64 lease_begin(Segment *s, Ticket *t, const Selection *selection);
/* Unless it is acknowledged, its elements go back. Its ticket goes on as a view of whatever it still holds. */
void lease_settle(Segment *s, Ticket *t, bool is_acked);

/* ---- subscription.c ---- */

static inline bool subscription_is_ordinary(const Ticket *t) { return !(t->flags & (WANT_LATEST | WANT_DEPTH)); }
Status subscription_begin(Segment *s, bool latest, u64 depth, Ticket **t); /* may commit. A depth of 0 is none. */
void subscriptions_trim_history(Segment *s);                               /* may commit */
void subscription_end(Segment *s, Ticket *t);                              /* may commit */
Want subscription_want(const Segment *s, const Ticket *t);                 /* for the element that it reads next */
void subscription_advance(Segment *s, Ticket *t, Record *read);            /* past that element */

/* ---- overflow.c: a ring that drops its oldest elements ---- */

void overflow_begin(Segment *s);  /* in the transaction that has added an element, which it may commit */
void overflow_finish(Segment *s); /* may commit */

/* ---- discard.c ---- */

Status discard_key(Segment *s, i64 key, bool or_next, bool *was_there); /* may commit */
void discard_end(Segment *s, Ticket *t);
void discard_spend(Segment *s, i64 key);     /* ends the one that is pending for this key */
void discard_arrival(Segment *s, Record *r); /* in place of adding what completes a key that is discarded */

/* ---- participant.c: producing() and consuming() blocks ---- */

Status participant_begin(Segment *s, TicketKind kind, Ticket **t); /* may commit */
/* May commit. A participant that has failed or died has a traceback, if an empty one. One that has ended well has NULL.
 */
void participant_end(Segment *s, Ticket *t, const char *traceback, u64 length);

/* ---- release.c ---- */

/* Gives back a reservation's room. Its ticket goes on as a view of the record. */
void reservation_refund(Segment *s, Ticket *t);
void ticket_release(Segment *s, Ticket *t); /* commits */
void tickets_clean_up(Segment *s);          /* may commit. Releases every orphan, and acts on every outcome. */
void tickets_recall(Segment *s); /* needs no lock. Calls for cleanup once the children of `lender` are done. */

/* ---- stream.c ---- */

void stream_close(Segment *s, bool cancel);
void stream_clear(Segment *s); /* commits */

/* ---- insert.c and read.c ---- */

/* One critical section's work. It may commit, and leaves its last transaction for lock_release to commit. If it fails,
 * no element has been added or removed, and with ST_WAIT or ST_DEFER it can be tried again. */
typedef Status Operation(Segment *s, Call *call, void *argument);

typedef struct {
    Arrival arrival;
    u64 size;                       /* of its record */
    u64 elements_left;              /* this one, and those that the same call inserts after it */
    void (*fill)(Record *, void *); /* for insert_small: writes fields and payloads, outside the journal */
    void *source;                   /* its second argument */
    Ticket *reservation;            /* from insert_reserve, for insert_publish */
    TicketKind keeps;               /* TICKET_VIEW or TICKET_PEEK, if the writer's arrays outlast insert_publish */
} Insert;
Operation insert_small;   /* in one critical section */
Operation insert_reserve; /* the caller then fills the record without the lock */
Operation insert_publish;

typedef struct Read {
    Want want;
    Selection selection;                                  /* the caller sets its mask */
    bool (*accept)(const Segment *, const struct Read *); /* is shown the selection before anything is removed */
    void *reader;                                         /* for `accept` */
    /* Room for a SMALL_RECORD, or NULL. Copying one there saves the critical section that would release it. */
    void *buffer;
    bool is_lease;        /* what is removed is only leased. There must be no `buffer`. */
    u64 max_wait;         /* with WANT_ANY: how long a batch that has one element waits for the others */
    Ticket *subscription; /* for read_next */

    Record *record; /* the result: the first record, or its copy in `buffer` */
    Ticket *hold;   /* keeps it, until the caller releases this; NULL for a copy */
    bool is_shared; /* others may read it too, now or later, so the reader must not write to it */
    bool refused;   /* by `accept` */
    bool removed;   /* the records have left the storage, and not just some of a key's components */
    u64 clears;     /* how many the stream had had when they left */
    union {
        u64 attempt; /* of a lease */
        u64 skipped; /* by a subscription, to get here */
    };
} Read;
Operation read_peek;  /* select and hold */
Operation read_take;  /* select, remove and hold. An element that is refused is only peeked. */
Operation read_batch; /* likewise for several, of a ring. A batch that is refused is ST_REFUSED. */
Operation read_next;  /* select, hold, and pass the subscription's next element. One that is refused is only peeked. */
Operation read_undo;  /* puts back what one of those three took, unless it was leased */

/* ---- fast_path.c. These need no lock. ---- */

enum { BYPASS = 4 }; /* a call that finds a fast path and cannot use it costs about what this many others save */
static inline void fast_path_note_bypass(Segment *s) { s->traffic.bypasses += fast_path_size(s) ? BYPASS : 0; }

/* A call's work on the fast path: ST_OK, ST_FALLBACK, or ST_WAIT with the other side's total so far as the detail. */
typedef Status Shortcut(Segment *s, void *argument);
Shortcut fast_path_put;                                       /* in place of insert_small */
Shortcut fast_path_get;                                       /* in place of read_take, for a Read that has a buffer */
Shortcut fast_path_lease;                                     /* in place of read_take, for a lease */
Progress fast_path_progress(const Segment *s, SideKind side); /* zero in format 1 */
/* Acknowledges a lease and gives up its ticket, or else returns false. No array may point into its record. */
bool fast_path_ack(Segment *s, Ticket *t);
u64 fast_path_acked(const Segment *s); /* the ticket that this has left, which `leased` still counts; or 0 */
bool fast_path_lease_is_unfinished(const Segment *s); /* a lease has committed, and has yet to update its ticket */

/* ---- gate.c: the fast path as a critical section sees it ---- */

u64 fast_path_holder(const Segment *s); /* needs no lock. The owner id of a peer that is on the fast path, or 0. */
/* Keeps both sides out of the fast path, or fails if one is busy. With `probes` it takes a side over from the dead. */
bool fast_path_pause(Segment *s, unsigned spins, bool probes);
/* May commit. Brings the ledger up to date, which must precede all else in a critical section. */
void fast_path_count(Segment *s);
/* A critical section tells of each element that it inserts or takes: its record's size if the fast path serves such
 * calls, or else 0. */
void fast_path_note_insert(Segment *s, u64 size);
void fast_path_note_take(Segment *s, u64 size);
void fast_path_release_acked(Segment *s); /* may commit. It must precede cleanup, which would give that element back. */
void fast_path_review(Segment *s); /* may commit. Builds or removes the fast path, as this handle's traffic suggests. */
void fast_path_resume(Segment *s); /* between transactions, when the critical section has nothing more to change */
