/* What the engine's files offer each other and the binding, lowest layer first.
 * Unless a group says otherwise, its functions need the lock. */
#pragma once

#include "layout.h"

#define MICROSECOND ((u64)1000)
#define MILLISECOND ((u64)1000000)
#define KIB ((u64)1024)
#define MIB (KIB * KIB)
#define TICK (200 * MILLISECOND)                       /* how often a sleeper looks for itself */
#define GRACE (40 * MILLISECOND)                       /* how long a woken waiter keeps its turn */
#define SMALL_RECORD ((u64)(QUICK_CLASSES - 1) * LINE) /* copied under the lock */

#define STATUSES(X)                                                                                                    \
    X(OK)                                                                                                              \
    X(WAIT)                                                                                                            \
    X(DEFER) X(REFUSED) X(RAISED) X(TIMEOUT) X(LOCK_TIMEOUT) X(END) X(LOST) X(CLOSED) X(UNLINKED) X(DETACHED)          \
        X(NO_SLOT) X(TOO_LARGE) X(NO_SPACE) X(NO_RANGE) X(DUPLICATE) X(TAKEN) X(DAMAGED)
#define AS_ENUM(name) ST_##name,
typedef enum { STATUSES(AS_ENUM) } Status;

/* One handle's private view of a segment. */
typedef struct {
    Header *h;
    u64 range;        /* mapped bytes; an observer maps only what exists */
    int fd;           /* carries the locks; never mapped, or a dead peer would look alive */
    u64 me;           /* our owner id; 0 without a slot */
    Journal *journal; /* peers use different ones, to keep them in their own caches */
    u64 detail;       /* the number that explains the last Status */
    bool inherited;   /* the lock came from a dead holder */
    bool added;       /* this visit completed `added_key` */
    i64 added_key;
    u64 *quick; /* the quick list that was used last */
    unsigned bell_count;
    Ticket *bells[16]; /* to ring once the lock is free */
} Segment;

#define AT(s, offset) ((void *)((char *)(s)->h + (offset)))
#define OFFSET(s, pointer) ((u64)((const char *)(pointer) - (const char *)(s)->h))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LOAD(word) atomic_load_explicit(&(word), memory_order_acquire)
#define STORE(word, value) atomic_store_explicit(&(word), value, memory_order_release)

static inline u64 round_up(u64 n, u64 unit) { return (n + unit - 1) & ~(unit - 1); }
static inline void *follow(const Segment *s, u64 offset) { return offset ? AT(s, offset) : NULL; }
static inline u64 block_size(const void *block) { return *(const u64 *)block & ~(u64)(LINE - 1); }

/* Starts to fetch lines that we are about to write. A visit's misses then overlap instead of adding up. */
static inline void prefetch(const void *start, u64 lines) {
    for (const char *line = start; lines--; line += LINE)
#if defined(__x86_64__)
        __asm__ volatile("prefetchw (%0)" : : "r"(line));
#else
        __builtin_prefetch(line, 1);
#endif
}
static inline void prefetch_block(const void *block, u64 size) { prefetch(block, MIN(size / LINE, 4)); }

#include "faults.h"
#include "journal.h"
#include "record.h"

/* os.c (no lock) */
u64 os_now(void);
u64 os_coarse_now(void);
u64 os_wall_time(void);
u64 os_page(void);
void os_relax(void);
void os_sleep(u64 nanoseconds);
bool os_sleep_on(sem_t *semaphore, u64 until);
int os_reopen(int fd);
int os_lock_byte(int fd, u64 byte, short type);
bool os_byte_is_locked(int fd, u64 byte);
bool os_commit(Segment *s, u64 offset, u64 length);
void os_populate(Segment *s, u64 offset, u64 length);
void os_punch(Segment *s, u64 start, u64 end);
u64 os_free_bytes(const Segment *s);

/* peer.c (no lock) */
u64 peer_claim(Segment *s, int fd);
void peer_adopt(Segment *s, u64 owner);
void peer_leave(Segment *s);
bool peer_is_alive(const Segment *s, u64 owner);
void peer_bury_dead(Segment *s);
static inline Peer *peer_of(const Segment *s, u64 owner) { return &s->h->peers[owner % PEER_LIMIT]; }

/* journal.c */
bool journal_roll_back(Segment *s);

/* heap.c. heap_alloc may commit the journal, so call it only where the state is whole. */
Status heap_alloc(Segment *s, u64 size, bool may_stay_cold, void **block);
void heap_free(Segment *s, void *block);
void heap_free_later(Segment *s, Block *first, Block *last);
void heap_collect(Segment *s);
void heap_flush_quick(Segment *s);

/* bins.c */
unsigned bin_of(u64 size);
void bins_remove(Segment *s, Block *b);
Block *bins_insert(Segment *s, Block *b, u64 size, u64 cold);
Block *bins_find(const Segment *s, u64 cold, u64 size);
Block *bins_largest_warm(const Segment *s, unsigned below);
void block_resize(Segment *s, Block *b, u64 size, u64 flags);
Block *block_after(const Segment *s, const Block *b);
Block *block_before(const Block *b);

/* pages.c */
void pages_retire(Segment *s, Block *b);
void pages_keep_at_most(Segment *s, u64 committed);
void pages_retire_idle(Segment *s, u64 now);
void pages_purge_step(Segment *s);

/* ticket.c */
void ticket_count_slab(Segment *s);
Status ticket_ensure(Segment *s);
Ticket *ticket_new(Segment *s, TicketKind kind, u64 block);
void ticket_become(Segment *s, Ticket *t, TicketKind kind);
void ticket_decide(Segment *s, Ticket *t, u64 fate); /* no lock */
Ticket *ticket_at(const Segment *s, u64 index);      /* no lock; NULL past the last */
bool ticket_is_orphan(const Segment *s, const Ticket *t);
enum { SPARE_TICKETS = 16 };
#define FOR_LIST(s, t, kind) for (Ticket *t = follow(s, (s)->h->lists[kind].first); t; t = follow(s, t->next))
#define FOR_TICKETS(s, t) for (u64 i_ = 0; (t = ticket_at(s, i_)); i_++)

/* ring.c */
Status ring_ensure(Segment *s);
void ring_shrink(Segment *s);
static inline u64 *ring_slot(const Segment *s, u64 position) {
    const Header *h = s->h;
    u64 *slots = AT(s, h->ring + LINE);
    return &slots[(h->total_in - h->count + position) & (h->ring_size - 1)];
}
static inline Record *ring_at(const Segment *s, u64 position) { return AT(s, *ring_slot(s, position)); }

/* index.c */
Record *index_find(const Segment *s, u64 root, i64 key);
Record *index_first(const Segment *s, u64 root);
Status index_make_room(Segment *s, u64 *root, i64 key);
void index_insert(Segment *s, u64 root, Record *r);
void index_remove(Segment *s, u64 *root, i64 key);

/* wait.c */
typedef struct {
    Ticket *place; /* in the line of waiters, once the call has joined it */
    Ticket *bell;  /* an event loop's; otherwise the place is its own bell */
    bool join;     /* join the line rather than just report ST_WAIT */
} Call;
typedef struct {
    TicketKind kind;
    u64 flags, slots, bytes, next_bytes;
    i64 key;
} Want;
Status wait_turn(Segment *s, Call *call, const Want *want);
void wait_leave(Segment *s, Call *call);
void wait_end(Segment *s, Ticket *t);
void wait_settle(Segment *s);
void wait_ring_all(Segment *s, u64 owner); /* no lock; owner 0: everyone */

/* holders.c */
void record_drop(Segment *s, Record *r, u64 holders);
void reservation_refund(Segment *s, Ticket *t);
void ticket_release(Segment *s, Ticket *t);
void tickets_reap(Segment *s);

/* stream.c */
void stream_close(Segment *s, bool cancel);
void stream_clear(Segment *s);
Status producer_begin(Segment *s, Ticket **producer);
void producer_finish(Segment *s, Ticket *producer);
void producer_fail(Segment *s, Ticket *producer, const char *text, u64 length);

/* insert.c */
typedef struct {
    u64 size, cost; /* of the block; against memory_limit */
    u64 rows_left;  /* this element and those that the same call inserts after it */
    i64 key;
    const u64 *mask;                /* a map put's components */
    void (*fill)(Record *, void *); /* writes a small record under the lock */
    void *source;
    Ticket *reservation;
    bool keep_view; /* the writer's arrays outlive the commit */
} Insert;
Status insert_small(Segment *s, Call *call, void *insert);
Status insert_reserve(Segment *s, Call *call, void *insert);
Status insert_commit(Segment *s, Call *call, void *insert);

/* take.c */
typedef struct Take {
    Want want;
    const u64 *mask;                                      /* a map read's components */
    bool (*accept)(const Segment *, const struct Take *); /* may refuse `count` from `record` on */
    void *reader;
    void *buffer; /* where a small record may be copied, to save a second visit */
    Record *record;
    u64 count;
    Ticket *hold; /* NULL if the record is in `buffer` */
    bool peeked;  /* someone is still copying it, so it must not be written to */
    bool refused; /* so it was only peeked */
} Take;
Status take(Segment *s, Call *call, void *take);

/* lock.c */
bool lock_try(Segment *s, unsigned spins);
bool lock_take_over(Segment *s);
bool lock_recover(Segment *s);
void lock_forfeit(Segment *s);
bool lock_enter(Segment *s);
void lock_release(Segment *s);

/* copy.c (no lock) */
void copy_payload(void *to, const void *from, u64 nbytes);
void copy_padded(char *to, const i64 *to_dims, const char *from, const i64 *from_dims, unsigned rank, u64 item_size,
                 const char *padding);

/* segment.c (no lock). Those that return text return NULL, or what is wrong. */
Status segment_format(Segment *s, void *address, Identity identity, const char *description);
const char *segment_identify(int fd, Identity *identity, char **description);

/* check.c */
const char *check_header(const Segment *s, u64 file_size);
const char *check_all(const Segment *s, u64 file_size);
