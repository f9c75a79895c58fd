/* The segment format: the one definition of everything that lies in shared memory.
 *
 * A reference is a byte offset from the start of the segment, and 0 means none. Unless a comment says otherwise, a
 * field is written only by the lock's holder, through the journal.
 *
 * Nothing that is here can change: frozen.h asserts each offset and number. The format grows inside Extension, and
 * each addition has a feature bit. docs/format.md says how. */
#pragma once

#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef uint64_t u64;
typedef int64_t i64;

enum {
    FORMAT_VERSION = 2,     /* of new segments. Format 1 is the same without an Extension. */
    LINE = 64,              /* a cache line: the alignment of every block, and of every payload that is as long */
    PEER_LIMIT = 2048,      /* handles of one segment */
    COMPONENT_LIMIT = 1024, /* of one element */
    RANK_LIMIT = 32,        /* axes of one component */
    MASK_WORDS = 16,        /* of the largest mask, which has a bit for each component */
    JOURNALS = 8,           /* peers share these out, so that each tends to stay in one core's cache */
    JOURNAL_ENTRIES = 255,  /* the most stores of one transaction */
    BINS = 320,             /* size classes of free blocks */
    QUICK_CLASSES = 144,    /* a block of fewer cache lines than this can be kept in a quick list */
    SLAB_LIMIT = 28,        /* slabs of tickets, each twice the size of the last */
    FIRST_SLAB_TICKETS = 64,
    KEPT_SLABS = 5,         /* are never freed. From format 2 the others are late slabs, which are. */
    NODE_KEYS = 29,         /* of one node of an index */
    FREE_LIST_CELLS = 2048, /* the most spare records that the fast path keeps */
};

/* ---- Blocks, which tile the heap ---- */

enum {
    BLOCK_FREE = 1,
    BLOCK_COLD = 2, /* some of its pages may not be allocated, so touching them could be a bus error */
};
typedef struct {
    u64 size;   /* a multiple of LINE, with BLOCK_FREE and BLOCK_COLD in the low bits */
    u64 before; /* the size of the block that ends where this one starts */
    u64 next;   /* in a bin, a quick list, the garbage or the retired blocks */
    union {
        u64 prev;      /* in a bin */
        u64 purged_to; /* while retired: its pages below this offset have been given back */
    };
} Block;

/* Two counts in one word, so that one journalled store changes both. The low half counts all holders of a record: the
 * container and each ticket that names it. The high half counts those that are peeks. */
typedef u64 Holders;
#define ONE_HOLDER ((Holders)1)
#define ONE_PEEKER (((Holders)1 << 32) + ONE_HOLDER)

enum {
    RECORD_SINGLE = 1,    /* it was put as a bare array, not as a tuple of one */
    RECORD_ML_DTYPES = 2, /* its reader needs the ml_dtypes package */
    RECORD_DISCARDED = 4, /* so a read that has taken some of its components must not put them back */
    RECORD_HIDDEN = 8,    /* its key is leased: it keeps its entry in the index, and is in no count but `leased` */
    /* The bits from here up count its leases, outside the journal: one that is killed as it begins may count too. */
    RECORD_LEASED_ONCE = 256,
};
/* One element, or one part of it. Behind it come a mask (if keys have one), the Fields, and the payloads.
 * Each partial put of a key is a part, and the first part stands for the whole key.
 * Until a record is added, only its first four words and its mask go through the journal. */
typedef struct {
    u64 size;   /* as in Block */
    u64 before; /* as in Block */
    union {
        Holders holders; /* in a first part */
        u64 next_part;   /* in a later part */
    };
    u64 cost; /* bytes charged against memory_limit; in a first part, for all that the key still has */
    union {
        u64 next_in_batch; /* set when a batch is taken; outside the journal, as it means nothing before that */
        u64 unread_by;     /* in a broadcast: how many ordinary subscriptions are yet to read it */
    };
    u64 later_parts; /* the latest of this key's other parts */
    union {
        i64 key;    /* in an index */
        u64 serial; /* in a ring: `total_in` when it was added. Format 1 has 0. */
    };
    uint32_t fields; /* how many Fields it has */
    uint32_t flags;  /* RECORD_... */
} Record;

/* Describes one component. Without a schema, the text of its dtype follows the dimensions. */
typedef struct {
    uint16_t index;       /* of the component, in its element */
    uint8_t rank;         /* how many dimensions follow */
    uint8_t variable;     /* it holds strings: its payload is one u64 length per item, and then the items */
    uint32_t text_length; /* of the dtype; 0 with a schema */
    u64 offset;           /* of the payload, from the start of the record */
    u64 nbytes;           /* of the payload */
    i64 dims[];
} Field;

/* A node of an index, which is a B+ tree. */
typedef struct {
    Block block;
    u64 count;             /* of the entries in use */
    u64 level;             /* 0 in a leaf */
    i64 keys[NODE_KEYS];   /* ascending. Above the leaves, keys[i] is the least that values[i] may hold, for i > 0. */
    u64 values[NODE_KEYS]; /* records or tickets in a leaf, and nodes above */
} Node;

/* ---- Tickets ---- */

typedef enum {
    /* Each of these kinds has a list in the Header. Apart from the free tickets, it is in order of arrival. */
    TICKET_FREE = 0,
    TICKET_WRITER = 1,      /* waits for room */
    TICKET_READER = 2,      /* waits for the next elements, in the wait queue with the other readers */
    TICKET_WATCHER = 3,     /* waits for one key or position, and delays nobody */
    TICKET_RESERVATION = 4, /* holds room, and a record that is being written */
    TICKET_PRODUCER = 5,    /* a producing() block */
    TICKET_LOST = 6,        /* a producer that has failed or died; it outlasts its owner */
    /* These are on no list. */
    TICKET_VIEW = 7,      /* holds a record that its owner reads or has arrays of */
    TICKET_PEEK = 8,      /* likewise, but its owner shares the record, so no reader may write to it */
    TICKET_BATCH = 9,     /* holds a chain of records that its owner is stacking */
    TICKET_NOTIFIER = 10, /* has the one semaphore that wakes all the waiters of an event loop */
    /* From format 2. */
    TICKET_LEASE = 11,   /* holds a record or a chain, which goes back unless it is acknowledged */
    TICKET_DISCARD = 12, /* the next element under its key is dropped. It is in the index of discards. */
    /* Each of these has a list in the Extension. */
    TICKET_SUBSCRIPTION = 16,  /* a reader of a broadcast */
    TICKET_CONSUMER = 17,      /* a consuming() block */
    TICKET_LAST_CONSUMER = 18, /* one that has ended and left no other; it outlasts its owner */
    TICKET_KINDS,
} TicketKind;
enum {
    HEADER_LISTS = 7,
    FIRST_EXTENSION_KIND = 16, /* of those that are listed in the Extension */
    EXTENSION_LISTS = 16,
};
enum {
    WANT_BATCH = 1,      /* a reader that takes all its elements at once */
    WANT_UP_TO = 2,      /* and makes do with fewer once no more can come */
    WANT_PEEK = 4,       /* a watcher that removes nothing */
    WANT_URGENT = 8,     /* a writer whose key a reader is waiting for */
    WANT_ANY = 16,       /* a watcher for whichever element can be read; a batch that will make do with one */
    WANT_PATIENT = 32,   /* it goes on waiting when a producer or the last consumer is lost */
    WANT_LATEST = 64,    /* a subscription that skips to the newest element */
    ENDED_WELL = 128,    /* the last consumer did */
    WANT_LEASE = 256,    /* a batch that is leased, so an element that has come back makes one by itself */
    BEGAN_CLOSED = 512,  /* a producer that came after the close, so its failure says nothing of the stream */
    WANT_REPLACE = 1024, /* a reservation that takes the place of whatever its key has */
    WANT_DEPTH = 2048,   /* a subscription that skips all but the newest `elements` */
    WANT_IGNORE = 4096,  /* a reader to which a lost producer is one that has finished */
};
enum {
    OUTCOME_HELD = 0,
    OUTCOME_ABANDONED = 1, /* the next lock holder is to release it */
    OUTCOME_PINNED = 2,    /* a forked child with no ticket of its own may be using the record, so it is not freed */
    OUTCOME_ABORTED = 4,   /* the next lock holder is to give back this reservation's room, or this lease's elements */
    OUTCOME_LENT = 8,      /* the pin lasts only while its owner's lending byte is locked */
    OUTCOME_ACKED = 16,    /* this lease's elements are done with, whatever else becomes of it */
};
/* One thing that a peer holds or waits for. A ticket never moves, so its owner may read and abandon it without the
 * lock. Others may read and wake it without the lock if its slab is kept, or while they lock BYTE_SCANNING. */
typedef struct {
    u64 kind;  /* a TicketKind */
    u64 flags; /* WANT_... of a waiter, lease or subscription; ENDED_WELL */
    u64 owner; /* the owner id of its peer */
    u64 next;  /* in its kind's list */
    u64 prev;  /* likewise, except among the free */
    union {
        u64 record;       /* that it holds; the first, in a batch */
        u64 subscription; /* a watcher's, if it has one */
        u64 traceback; /* a lost producer's or consumer's: a block whose text starts at its second cache line, or 0 */
    };
    u64 elements; /* how many a waiter wants or wants room for, or a reservation or a lease has; a depth */
    union {
        u64 bytes;            /* of memory_limit, that a writer wants in all, or a reservation takes up */
        u64 traceback_length; /* of that text */
    };
    u64 next_bytes; /* what the next of a writer's elements costs */
    union {
        i64 key;      /* in an index: what a writer, reservation, watcher or discard is about */
        i64 position; /* in a ring: what a watcher waits for, counted from the oldest element */
        u64 serial;   /* in a broadcast: the first element that a subscription, or its watcher, has not passed */
        i64 pid;      /* a producer's or consumer's, for messages */
    };
    u64 since;           /* when a wait, a lease or a block began, in monotonic nanoseconds */
    u64 notifier;        /* the ticket whose semaphore wakes this waiter: itself, or a TICKET_NOTIFIER */
    u64 ready_since;     /* when a waiter became able to go, or 0; a hint, outside the journal */
    _Atomic u64 woken;   /* a waiter's semaphore has been posted since it last looked; a hint, outside the journal */
    _Atomic u64 outcome; /* OUTCOME_...: the one word that the owner stores without the lock */
    u64 late_slab;       /* the number of its slab if that is a late one, or else 0 */
    u64 looked_at;       /* when a waiter with this notifier last ran; a hint, outside the journal */
    u64 clock;           /* the time namespace of `looked_at`, and likewise a hint */
    u64 children[2];     /* of a reservation, in the tree of those that have keys */
    union {
        sem_t semaphore; /* only ever wakes a sleeper, and counts nothing */
        u64 semaphore_room[4];
    };
} Ticket;

typedef struct {
    u64 first, last; /* tickets */
} List;

/* ---- Peers ---- */

/* An owner id is generation * PEER_GENERATION | PEER_LIVE | slot. A peer keeps that byte of the file locked. */
enum { PEER_LIVE = PEER_LIMIT, PEER_GENERATION = 2 * PEER_LIMIT };
enum { NOBODY = PEER_LIVE }; /* an owner id of generation 0, which no peer ever has */

/* The other bytes of the file that are locked. */
enum {
    BYTE_ATTACHED = 0, /* by every attached handle, shared */
    BYTE_REMOVING = 1, /* by whoever is removing the name */
    BYTE_ROLE = 2,     /* by the one handle that has the role, such as the device that reads this infeed */
    BYTE_TURN = 3,     /* by an op that feeds or reads all devices, so that two of them do not mix */
    BYTE_CREATING = 4, /* by the creator, while the file has its scratch name */
    BYTE_SCANNING = 5, /* by whoever reads late slabs without the lock, shared */
    BYTE_IN_RUN = 6,   /* by every attached handle, shared, except those that only found a run which had broken off */
};
/* A cache's key is added to this. That byte is locked by whoever is loading the key's sample. */
#define FIRST_KEY_BYTE ((u64)1 << 61)
/* Locked by the forked children that use this owner's views with no tickets of their own, shared. */
#define LENDING_BYTE(owner) (((u64)1 << 62) + (owner))

/* A slot. All of it is outside the journal, and only its peer writes the fields after `owner`. */
typedef struct {
    _Atomic u64 owner;      /* without PEER_LIVE, the slot is free */
    uint32_t pid;           /* for messages; it decides nothing */
    uint32_t pid_namespace; /* the inode of that in which `pid` is valid */
    i64 missed_key;         /* that of its last get which timed out. An insert of this key ignores the limits. */
    uint32_t has_missed;    /* whether `missed_key` is set */
    uint16_t detached;      /* it keeps the slot only for its views */
    uint16_t is_active;     /* it has made a call and its process is not exiting, so its end would be a death */
} Peer;

/* ---- The start of the segment: Header, Extension (from format 2), the description as JSON, and the heap ---- */

/* Written once, before the segment has a name. _broker/identity.py writes and verifies it. */
typedef struct {
    char magic[8];
    u64 version;
    u64 checksum;           /* of all that never changes */
    u64 range;              /* bytes that every peer maps */
    u64 heap_start;         /* the offset of the first block */
    u64 description_length; /* in bytes */
    u64 capacity;           /* elements; 0 is no limit */
    u64 memory_limit;       /* bytes; 0 is no limit */
    u64 producers;          /* the stream closes once this many have finished; 0 is never */
    u64 key_components;     /* how many components make a key complete; 0 where keys have no masks */
} Identity;

/* The old values of the words that the open transaction has changed. */
typedef struct {
    _Atomic u64 count; /* of the entries; 0 between transactions */
    u64 unused;
    struct {
        u64 offset; /* of the word */
        u64 old;    /* its value before */
    } entries[JOURNAL_ENTRIES];
} Journal;

typedef struct {
    u64 occupied[BINS / 64]; /* a bit for each bin that has a block */
    u64 first[BINS];         /* the most recently freed block of each */
} Bins;

enum {
    MARK_READ = 1, /* a read other than a peek has left its element in place, or has raised at the end of the stream */
    MARK_END_TOLD = 2, /* it has raised so, and was not that of a subscription to the latest */
};
enum { OPEN = 0, CLOSED = 1, CANCELLED = 2 /* closed, and inserts that are under way fail */ };
typedef struct {
    Identity identity;

    /* These only grow, and need no lock. */
    _Atomic u64 unlinked;   /* 1 once it is destroyed */
    _Atomic u64 extent;     /* the file is at least this long */
    _Atomic u64 peers_used; /* no later slot has ever been taken */
    _Atomic u64 marks;      /* MARK_...: what readers have had, which the counts do not show */

    _Alignas(2 * LINE) _Atomic u64 lock; /* its holder's owner id, or 0 */
    _Atomic u64 needs_cleanup;           /* some ticket awaits release; set without the lock */
    /* For those who look without the lock; copied at the end of each critical section. The fast path's progress is to
     * be added. */
    struct {
        _Atomic u64 size; /* `count`, less what is claimed */
        _Atomic u64 incomplete;
        _Atomic u64 nbytes; /* less what is claimed */
        _Atomic u64 total_in, total_out, closed;
    } shown;

    /* The ledger. Every insert and read outside the fast path writes this cache line. */
    _Alignas(2 * LINE) u64 count; /* complete elements, claimed ones included */
    u64 nbytes;                   /* the cost of all that is staged and reserved */
    u64 total_in;                 /* elements that have ever become complete */
    u64 total_out;                /* elements that have ever been read and removed */
    u64 bytes_in;                 /* the cost of all that has ever been inserted, other than on the fast path */
    u64 bytes_out;                /* and removed by reads */
    u64 reserved;                 /* capacity that reservations take up */
    u64 cached;                   /* bytes in the quick lists */

    _Alignas(2 * LINE) u64 claimed; /* the oldest elements, which the first reader has gathered towards its batch */
    u64 claimed_bytes;              /* their cost. Neither counts against the limits. */
    u64 ring;                       /* a block whose cells, from its second cache line on, refer to records */
    u64 ring_size;                  /* in cells: a power of two, or 0 before the first insert */
    u64 closed;                     /* OPEN, CLOSED or CANCELLED */
    u64 garbage;                    /* blocks to free at the end of this critical section */
    u64 retired;                    /* blocks whose pages are being given back */
    u64 incomplete;                 /* keys that still lack components */
    List lists[HEADER_LISTS];       /* by TicketKind; the free tickets use `first` alone */
    u64 complete_index;             /* the root node of the keys that can be read */
    u64 incomplete_index;           /* and of the others */
    u64 free_tickets;               /* how many */
    u64 slab_count;                 /* outside the journal: it counts no slab that a transaction is changing */
    u64 slabs[SLAB_LIMIT];          /* blocks with tickets from their second line on */
    u64 clearing;                   /* 1 while a clear is under way, which the next holder must finish */
    u64 closed_by;                  /* a pid */
    u64 closed_at;                  /* nanoseconds of the Unix epoch */
    u64 producers_done;             /* producing() blocks that have ended well */
    u64 writers_blocked;            /* nanoseconds, over all waits that have ended */
    u64 readers_blocked;            /* likewise, watchers included */
    u64 used;                       /* bytes of the blocks in use, the quick lists included */
    u64 warm;                       /* bytes of the free blocks that have all their pages */
    u64 peak;                       /* the most that `used` has been in this window of about a second */
    u64 last_peak;                  /* and in the window before */
    u64 peak_since;                 /* when this window began, in monotonic nanoseconds */
    u64 quick[QUICK_CLASSES];       /* by size in cache lines: freed blocks that are kept unmerged, for reuse */
    Bins bins[2];                   /* of the warm free blocks, and of the cold */
    u64 reservations;               /* the root of a tree of those that have keys */
    u64 producers_replaced;         /* lost ones, whose place a new block has taken */

    /* The rest is outside the journal. */
    _Alignas(LINE) _Atomic u64 next_sweep; /* when someone should next look for dead peers */
    _Atomic u64 peer_left_at; /* when one last died or detached; 0 once a writer has passed the limits for that */
    _Atomic u64 peers_died;   /* active peers whose slots a sweep has freed */
    _Atomic u64 noted_at;     /* when a handle last noted the totals, in monotonic nanoseconds. These five are hints. */
    _Atomic u64 noted_in;     /* total_in */
    _Atomic u64 noted_out;    /* total_out, less what is leased */
    _Atomic u64 read_at;      /* when it was last read from, or empty */
    _Atomic u64 moved_at;     /* when it was last read from or written to */
    _Alignas(LINE) _Atomic u64 role_word; /* from the handle with the role to the others; the engine ignores it */
    _Atomic u64 canary;                   /* readers raise it, to see that a private mapping still shows new stores */
    _Atomic u64 noted_returned;           /* a hint: `returned` when it was last read from, or empty */
    _Alignas(LINE) Journal journals[JOURNALS];
    Peer peers[PEER_LIMIT];
} Header;

/* A process may use a segment only if it knows every feature that the segment has. */
enum {
    FEATURE_WHOLE_KEYS = 1,    /* elements are stored by key, but with no masks: each is put and taken whole */
    FEATURE_BROADCAST = 2,     /* elements are read through subscriptions */
    FEATURE_FAST_PATH = 4,     /* a ring that may have a fast path */
    FEATURE_MARKS = 8,         /* every reader must set `marks`, and the fast path may hold a lease's ticket */
    FEATURE_DROPS_OLDEST = 16, /* a ring whose inserts never wait, and drop what is in their way */
    FEATURE_DEPTH = 32,        /* a broadcast whose subscriptions may have a depth */
    FEATURE_ARRAY = 64, /* the file goes on past the address range, with a SharedArray. The engine ignores that. */
    FEATURE_UNTIL_EMPTY = 128, /* it goes with its last process once it is empty */
    KNOWN_FEATURES = 255,
};
/* The free tickets of one late slab. They are used only when no earlier slab has any, so that it can empty. */
typedef struct {
    u64 first; /* the others follow by `next` */
    u64 count;
} FreeTickets;

/* ---- The fast path, in which a ring's plain puts and gets do without the lock and the journal ---- */

typedef enum { SIDE_PUT = 0, SIDE_GET = 1 } SideKind;
/* What a side's lock holds when it is not an owner id. */
enum {
    SIDE_SHUT = 0,
    SIDE_PAUSED = 1, /* for a critical section, after which it will probably be free again */
    SIDE_FREE = 2,
};
/* What one side has done on the fast path, ever. */
typedef struct {
    u64 elements, bytes;
} Progress;
/* The writers' or the readers' end of the fast path. All of it is outside the journal. */
typedef struct {
    _Alignas(2 * LINE) _Atomic u64 lock;
    Progress seen; /* the other side's, when this one last looked */
    /* The terms, which each critical section works out anew. A lead is this side's progress less the other's. */
    i64 lead_to_wait;     /* with this lead in elements, a call must wait */
    i64 lead_to_fallback; /* with this one it needs the lock, as the free list or the ring has run out */
    i64 byte_lead;        /* the most that memory_limit allows a writer */
    u64 first_serial;     /* this side's next element has this serial plus `elements`... */
    u64 first_spare;      /* ...and likewise this position in the free list */

    /* Of the readers' side alone. The next lease on the fast path reuses this ticket, or else the next critical section
     * releases it. */
    _Atomic u64 acked;     /* the ticket of a lease that was acknowledged on the fast path, or 0 */
    u64 leased_record;     /* what the lease that reuses it takes... */
    _Atomic u64 leased_at; /* ...if `elements` comes to be this; or 0 */

    _Alignas(2 * LINE) _Atomic u64 elements; /* the store that raises this commits a call */
    _Atomic u64 bytes[2];                    /* that go with an even and with an odd `elements` */
} Side;

/* Room to grow. What no feature of a segment uses is zero. */
typedef struct {
    /* Written once, and covered by the checksum. */
    u64 features;              /* FEATURE_... */
    u64 awaited_subscriptions; /* inserts wait until there are this many at once */
    u64 spare_settings[14];    /* options that are fixed at creation */

    /* Written by the lock's holder, through the journal. */
    List lists[EXTENSION_LISTS];        /* by kind, from FIRST_EXTENSION_KIND */
    FreeTickets late_slabs[SLAB_LIMIT]; /* by the number of the slab */
    u64 clears;                         /* how many have begun */
    u64 leased;            /* elements. The ring keeps a cell for each, so that returning one cannot fail. */
    u64 returned;          /* elements that leases have ever given back */
    u64 disordered;        /* so many of the ring's first cells must be sorted by serial before the next read */
    u64 discard_index;     /* the root node of the pending discards */
    u64 discards;          /* how many there are */
    u64 newest;            /* a broadcast's last record, for which this is a further holder */
    u64 subscriptions;     /* the ordinary ones, which read every element */
    u64 subscriptions_met; /* the most that there have been at once, of both sorts, up to the awaited number */
    u64 fast_path_size;    /* of each record that the fast path moves; 0 while there is no fast path */
    /* A block whose FREE_LIST_CELLS, from its second cache line on, refer to spare records of that size. */
    u64 free_list;
    u64 oldest_spare;             /* its cell is this modulo FREE_LIST_CELLS */
    u64 spares;                   /* how many there are */
    Progress counted[2];          /* by side: how much of its progress the ledger includes */
    u64 heaped;                   /* so many of the last `disordered` cells are a heap, whose root is the very last */
    u64 unused_parts[SLAB_LIMIT]; /* by late slab: a bit for each 64th of it that is known to have only free tickets */
    u64 dropped;                  /* elements that inserts have ever dropped */
    u64 overflowing;              /* 1 while an insert is dropping elements, which the next holder must finish */
    u64 with_depth;               /* how many subscriptions have a depth */
    u64 history; /* the ring keeps so many of the newest elements for those, and is a further holder of each */
    u64 spare_ledger[102]; /* counts, and references to blocks */

    /* For protocols that do without the lock. Each has a pair of cache lines, as the CPU fetches them in pairs. */
    /* Any peer adds to the counters, as for a cache's hits. The engine ignores them. */
    _Alignas(2 * LINE) _Atomic u64 counters[16];
    Side sides[2];
    u64 spare_lines[11][16];
} Extension;

#include "frozen.h"
