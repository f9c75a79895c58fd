/* The engine's lowest layer: the types that all of it shares, system calls, peers and the journal.
 * Only the journal needs the lock. */
#pragma once

/* Memory ordering. The code is written for weak ordering, as on aarch64. This list comes from review, not from a run
 * on such a machine.
 *
 * - The lock: acquiring compare-and-swap; releasing store. All else under the lock is ordered by it, and so are
 *   payloads, which are written before they are published and read after they are taken.
 * - A side's lock, and its count: as the lock; a releasing store, and acquiring loads. A record and its cell are
 *   written before the count that the other side reads. The model fails without any one of the releasing stores.
 * - Taking over: sequentially consistent, after a probe. The kernel's release of the dead holder's file lock orders
 *   its stores before the probe. Owner ids never repeat.
 * - Journal: entry, then a releasing count, then a releasing value. No value can be seen changed without its entry.
 * - Commit: releasing store, then a fence. Plain stores to a freed block stay behind it.
 * - A ticket's outcome, and the flag that calls for cleanup: release, then exchange on both sides. Whoever clears
 *   the flag sees every outcome that was set before it.
 * - Peer slots: byte lock, then a sequentially consistent swap. An id is alive before it is visible.
 * - Extent, and the count of ticket slabs: release and acquire. Each is raised only after the memory exists and its
 *   transaction has committed.
 * - Freeing a slab, against a scan without the lock: a full fence on both sides. The count is lowered before the
 *   scanners' byte is probed, and read after it is locked.
 * - Unlink or detach, against a call that is about to sleep: a full fence on both sides. One sees the ticket, or the
 *   other sees the flag.
 * - A key that a get timed out on: release and acquire. The key is stored before its flag.
 * - Counts shown without the lock: release and acquire, word by word. They are hints. Every decision is taken again
 *   under the lock.
 */

#include "engine/layout.h"

#define MICROSECOND ((u64)1000)
#define MILLISECOND ((u64)1000000)
#define KIB ((u64)1024)
#define MIB (KIB * KIB)

/* clang-format off */
#define STATUSES(X)                                                                             \
    X(OK)                                                                                       \
    X(WAIT)         /* there is no element or no room yet */                                    \
    X(DEFER)        /* there is, but an earlier waiter is on its way to go first */             \
    X(FALLBACK)       /* the fast path cannot serve this call, so it needs the lock */                  \
    X(REFUSED)      /* the reader's `accept` did not take the batch */                          \
    X(RAISED)       /* a Python exception is set */                                             \
    X(TIMEOUT)                                                                                  \
    X(LOCK_TIMEOUT) /* detail: the owner id of the lock's holder */                             \
    X(END)          /* the stream has ended, so this read can never be served */                \
    X(LOST)         /* a producer has failed, and what it staged has been read */               \
    X(NO_CONSUMER)  /* the last one has ended. detail: whether it ended well */                 \
    X(CLOSED)       /* the stream takes no more inserts */                                      \
    X(UNLINKED)                                                                                 \
    X(DETACHED)                                                                                 \
    X(NO_SLOT)      /* there are PEER_LIMIT peers already */                                    \
    X(NO_ACCESS)    /* a forked child may not open the file */                                  \
    X(FORKED)       /* this is a forked child, and what the call holds is its parent's */       \
    X(TOO_OLD)      /* the segment lacks a feature that this call needs */                      \
    X(NO_DESCRIPTOR) /* the program has closed the handle's descriptor */                       \
    X(SETTLED)      /* this lease has been acknowledged or aborted already */                   \
    X(INHERITED)    /* this lease or subscription is that of the process which forked ours */   \
    X(UNSUBSCRIBED)                                                                             \
    X(OTHER_LIBC)   /* the semaphores are those of another C library */                         \
    X(NO_SHAPE)     /* no array can have the shape to which the batch would be padded */        \
    X(TOO_LARGE)    /* for memory_limit. detail: the element's cost */                          \
    X(NO_SPACE)     /* in the file system. detail: the bytes needed */                          \
    X(NO_RANGE)     /* in the address range. detail: the bytes needed */                        \
    X(DUPLICATE)    /* the key has one of these components already. detail: the key */          \
    X(TAKEN)        /* one of these components has been read already. detail: the key */        \
    X(PARTIAL)      /* only a whole element can replace another */                               \
    X(DAMAGED)
/* clang-format on */
#define AS_ENUM(name) ST_##name,
typedef enum { STATUSES(AS_ENUM) } Status;

/* One handle's way into a segment. It is private to its process. */
typedef struct {
    Header *h;                     /* the start of the mapping */
    Extension *extension;          /* NULL in format 1 */
    const struct Storage *storage; /* a ring, an index or a broadcast */
    u64 range;                     /* mapped bytes; a handle that only looks maps just what exists */
    int fd;               /* carries our locks. It is never mapped, as a mapping would keep them after a fork. */
    u64 me;               /* our owner id; 0 without a slot */
    u64 clock;            /* the inode of our time namespace, or 0 */
    Journal *journal;     /* the one that we write */
    u64 detail;           /* the number that goes with the last Status */
    bool is_patient;      /* its calls have WANT_PATIENT */
    bool ignores_lost;    /* its calls have WANT_IGNORE */
    bool drops_oldest;    /* the segment has that feature */
    bool took_over;       /* the lock came from a dead holder, whose work is not yet undone */
    bool added;           /* this critical section has completed an element... */
    i64 added_key;        /* ...under this key */
    bool wakes_watchers;  /* this critical section must look at every watcher, as a dead holder may not have */
    u64 lender;           /* an owner whose views wait to be released until its children are done, or 0 */
    u64 *last_quick_list; /* which the next critical section will probably use too */
    struct {
        u64 size, streak; /* its last so many reads were plain gets of records of this size */
        bool varies;      /* or of smaller ones */
        u64 builds;       /* how often it has built a fast path */
        u64 bypasses;     /* rises with each insert or read that is not for the fast path, and falls with the others */
    } traffic;
    unsigned notifier_count;
    Ticket *notifiers[16]; /* whose semaphores are to be posted once the lock is free */
} Segment;

#define AT(s, offset) ((void *)((char *)(s)->h + (offset)))
#define OFFSET(s, pointer) ((u64)((const char *)(pointer) - (const char *)(s)->h))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LOAD(word) atomic_load_explicit(&(word), memory_order_acquire)
#define STORE(word, value) atomic_store_explicit(&(word), value, memory_order_release)

static inline u64 round_up(u64 n, u64 unit) { return (n + unit - 1) & ~(unit - 1); }
static inline void *follow(const Segment *s, u64 offset) { return offset ? AT(s, offset) : NULL; }

/* A word of the Extension's ledger. Format 1 lacks them, and behaves as if all were 0. */
#define EXTENDED(s, word) ((s)->extension ? (s)->extension->word : 0)

/* Starts to fetch cache lines that we are about to write, so that a critical section's cache misses overlap. */
static inline void prefetch(const void *start, u64 lines) {
    for (const char *line = start; lines--; line += LINE)
#if defined(__x86_64__)
        __asm__ volatile("prefetchw (%0)" : : "r"(line));
#else
        __builtin_prefetch(line, 1);
#endif
}

#include "faults.h"
#include "journal.h"

/* os.c. Times are in nanoseconds. */
u64 os_now(void);        /* monotonic */
u64 os_coarse_now(void); /* the same to a few milliseconds, and cheaper */
u64 os_wall_time(void);
u64 os_page(void);
void os_relax(void); /* for a spinning loop */
void os_sleep(u64 duration);
bool os_sleep_on(sem_t *semaphore, u64 duration);  /* true if it was posted; a signal cuts it short too */
bool os_semaphore_is_ours(const sem_t *semaphore); /* made by a C library that wakes as ours does */
int os_reopen(int fd);                             /* unlike dup, the result has locks of its own */
int os_lock_byte(int fd, u64 byte, short type);
bool os_byte_is_locked(int fd, u64 byte);             /* other than through `fd` */
bool os_allocate(Segment *s, u64 offset, u64 length); /* gives it pages, so that touching it is no bus error */
void os_populate(Segment *s, u64 offset, u64 length); /* maps those pages in one call, instead of a fault for each */
void os_punch(Segment *s, u64 start, u64 end);        /* gives back the whole pages in between */
u64 os_free_bytes(const Segment *s);                  /* of the file system */

/* peer.c */
u64 peer_take_slot(Segment *s, int fd); /* returns an owner id that is alive for as long as `fd` is open, or 0 */
void peer_adopt(Segment *s, u64 owner); /* makes that id this handle's own */
void peer_leave(Segment *s);
bool peer_is_alive(const Segment *s, u64 owner);        /* asks the kernel */
bool peer_has_company(const Segment *s, bool detached); /* another live peer, which has or has not detached */
void peer_sweep(Segment *s); /* frees the slots of the dead, which leaves their tickets to be released */
static inline Peer *peer_of(const Segment *s, u64 owner) { return &s->h->peers[owner % PEER_LIMIT]; }
