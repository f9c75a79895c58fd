/* The segment format: the one definition of everything that lies in shared memory.
 * References are byte offsets from the start of the segment, and 0 means none.
 * Any change here needs a new FORMAT_VERSION and a way to open the old one. */
#pragma once

#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef uint64_t u64;
typedef int64_t i64;

#define FORMAT_MAGIC "shmstage"
enum {
    FORMAT_VERSION = 1,
    LINE = 64, /* a cache line: the alignment of every block and payload */
    PEER_LIMIT = 2048,
    COMPONENT_LIMIT = 1024,
    RANK_LIMIT = 32,
    MASK_WORDS = COMPONENT_LIMIT / 64,
    JOURNALS = 8,
    JOURNAL_ENTRIES = 255,
    BIN_WORDS = 5,
    BINS = BIN_WORDS * 64,
    QUICK_CLASSES = 144,
    SLAB_LIMIT = 28,
    FIRST_SLAB_TICKETS = 64,
    NODE_KEYS = 29,
};

/* Written once, before the segment has a name. The description (JSON) follows the Header. */
typedef struct {
    char magic[8];
    u64 version;
    u64 checksum; /* of the fields below and the description */
    u64 range;    /* bytes that every peer maps */
    u64 heap_start;
    u64 description_length;
    u64 capacity, memory_limit, producers; /* 0: none */
    u64 key_components;                    /* a map's component count; 0 in a ring */
} Identity;

/* Every block starts like this. `next` and `prev` link it while it is free or on its way there. */
enum { BLOCK_FREE = 1, BLOCK_COLD = 2 /* may have pages that are not committed */ };
typedef struct {
    u64 size;   /* a multiple of LINE, with the flags in the low bits */
    u64 before; /* the size of the block that ends here */
    u64 next, prev;
} Block;

/* One element, or one partial put. A map's mask, the Fields, and the payloads follow in that order. */
enum { RECORD_SINGLE = 1, RECORD_ML_DTYPES = 2 };
#define ONE_PEEKER ((u64)1 << 32)
typedef struct {
    u64 size, before;
    u64 holders; /* low half: all holders; high half: peekers. In a later part: the next part */
    u64 cost;    /* bytes charged against memory_limit */
    u64 batch;   /* the next record of a taken batch */
    u64 parts;   /* later partial puts of the same key */
    i64 key;
    uint32_t fields, flags;
} Record;

/* One component. Without a schema, the text of its dtype follows the dimensions. */
typedef struct {
    uint16_t index;
    uint8_t rank;
    uint8_t variable; /* the payload is one u64 length per item, then the items */
    uint32_t text_length;
    u64 offset, nbytes; /* of the payload, from the record */
    i64 dims[];
} Field;

/* A B+ tree node. In an inner node keys[i] is the least key that values[i] may hold, for i > 0. */
typedef struct {
    Block block;
    u64 count, level;
    i64 keys[NODE_KEYS];
    u64 values[NODE_KEYS];
} Node;

/* A ticket records one thing that a peer holds or waits for. Tickets never move or change type,
 * so they may be read, abandoned and rung without the lock. */
typedef enum {
    TICKET_FREE,
    TICKET_WRITER,  /* waits for room */
    TICKET_READER,  /* waits for the next `slots` elements */
    TICKET_WATCHER, /* waits for one key or position, and delays nobody */
    TICKET_RESERVATION,
    TICKET_PRODUCER,
    TICKET_LOST, /* a failed producer; has no owner */
    TICKET_LISTS,
    TICKET_VIEW = TICKET_LISTS,
    TICKET_PEEK,
    TICKET_BATCH,
    TICKET_BELL, /* lends its semaphore to one event loop's waiters */
    TICKET_KINDS,
} TicketKind;
enum { WANT_BATCH = 1, WANT_UP_TO = 2, WANT_PEEK = 4, WANT_URGENT = 8 };
enum { FATE_HELD = 0, FATE_ABANDONED = 1, FATE_PINNED = 2, FATE_ABORTED = 4 };
typedef struct {
    u64 kind, flags, owner;
    u64 next, prev;
    u64 block;
    u64 slots, bytes; /* wanted or reserved */
    u64 next_bytes;   /* a writer's next element, of the `slots` it has left */
    i64 key;          /* or a position, or a producer's pid */
    u64 since;
    u64 bell;         /* the ticket whose semaphore wakes this waiter */
    u64 ready_since;  /* a hint, outside the journal */
    _Atomic u64 rung; /* likewise */
    _Atomic u64 fate; /* the one word that the owner stores without the lock */
    u64 unused[5];
    union {
        sem_t semaphore;
        u64 semaphore_room[4];
    };
} Ticket;

/* An owner is generation << 12 | PEER_LIVE | slot, and also the byte of the file that it locks. */
enum { PEER_LIVE = PEER_LIMIT, PEER_GENERATION = 2 * PEER_LIMIT };
enum { NOBODY = PEER_LIVE }; /* an owner of generation 0, which never lives */
enum { BYTE_ATTACHED, BYTE_REMOVING, BYTE_ROLE, BYTE_TURN };
typedef struct {
    _Atomic u64 owner;
    uint32_t pid, pid_namespace;
    i64 missed_key; /* the key of this slot's last get that timed out */
    uint32_t has_missed, detached;
} Peer;

typedef struct {
    _Atomic u64 count;
    u64 unused;
    struct {
        u64 offset, old;
    } entries[JOURNAL_ENTRIES];
} Journal;

typedef struct {
    u64 first, last;
} List;

typedef struct {
    u64 occupied[BIN_WORDS];
    u64 first[BINS];
} Bins;

enum { OPEN, CLOSED, CANCELLED };
typedef struct {
    Identity identity;
    _Atomic u64 unlinked;
    _Atomic u64 extent; /* the file is at least this long */
    _Atomic u64 peers_used;

    /* The lock, and committed values for those who read without it. */
    _Alignas(2 * LINE) _Atomic u64 lock;
    _Atomic u64 untidy; /* some ticket is abandoned or orphaned */
    struct {
        _Atomic u64 size, incomplete, nbytes, total_in, total_out, closed;
    } shown;

    /* From here to `next_sweep`, only the lock holder writes, and through the journal. */
    _Alignas(2 * LINE) u64 count; /* complete elements, claimed ones included */
    u64 nbytes;                   /* staged and reserved */
    u64 total_in, total_out, bytes_in, bytes_out;
    u64 reserved; /* slots */
    u64 cached;   /* bytes in the quick lists */

    _Alignas(2 * LINE) u64 claimed;
    u64 claimed_bytes;
    u64 ring, ring_size;
    u64 closed, garbage, purging, incomplete;
    List lists[TICKET_LISTS]; /* by kind; the free list uses `first` alone */
    u64 complete_index, incomplete_index;
    u64 free_tickets, slab_count, slabs[SLAB_LIMIT];
    u64 clearing;
    u64 closed_by, closed_at; /* pid, and nanoseconds of the Unix epoch */
    u64 producers_done;
    u64 writers_blocked, readers_blocked; /* nanoseconds, of waits that have ended */
    u64 used, warm;                       /* bytes allocated; bytes free and committed */
    u64 peak, last_peak, peak_since;
    u64 quick[QUICK_CLASSES];
    Bins bins[2]; /* warm, cold */

    _Alignas(LINE) _Atomic u64 next_sweep;
    _Alignas(LINE) _Atomic u64 note; /* belongs to the holder of the role */
    _Alignas(LINE) Journal journals[JOURNALS];
    Peer peers[PEER_LIMIT];
} Header;

_Static_assert(sizeof(Record) == LINE && sizeof(Field) == 24 && sizeof(Node) == 512, "format");
_Static_assert(sizeof(Ticket) == 192 && sizeof(Peer) == 32 && sizeof(Journal) == 4096, "format");
_Static_assert(offsetof(Header, lock) == 128 && offsetof(Header, count) == 256, "format");
_Static_assert(offsetof(Record, holders) == offsetof(Block, next), "parts chain like garbage");
_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "atomics must work across processes");
