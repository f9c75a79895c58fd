/* Storage: where the staged records are, and the ledger's counts of them. It knows nothing of who may insert or read,
 * or when. Everything here needs the lock, unless it says otherwise. */
#pragma once

#include "engine/heap/heap.h"

#include "record.h"

/* What an insert brings. */
typedef struct {
    i64 key;
    const u64 *mask; /* its components, where keys have masks */
    u64 cost;
    bool is_reserved; /* it has been reserved, so a ring has a cell for it already */
    bool replaces;    /* it is whole, and takes the place of whatever its key has */
} Arrival;

/* What an arrival would do. */
typedef struct {
    Record *earlier;  /* the first part of its key, if one has come */
    bool completes;   /* it would leave an element that can be read */
    Record *replaced; /* what it would drop: the key's element, leased or not, or its parts so far */
    bool frees_room;  /* and that counts against the capacity */
} Effect;

/* What a read has chosen. */
typedef struct {
    Record *first;
    u64 count;       /* of elements from `first` on; more than one only in a ring */
    const u64 *mask; /* of their components, where keys have masks */
    bool is_batch;   /* removing them links them by `next_in_batch` */
    bool is_leased;  /* a key that is removed stays in the index, hidden */
} Selection;

typedef struct Storage {
    bool has_keys, is_broadcast;
    /* Changes nothing. It fails if the arrival could never be added. */
    Status (*foresee)(Segment *, const Arrival *, Effect *);
    /* May commit. Afterwards `add` cannot fail. */
    Status (*make_room)(Segment *, const Arrival *, Effect);
    /* Takes over the record's one holder. */
    void (*add)(Segment *, Record *, Effect);
    /* The element that is read next. There must be one. A broadcast has no such thing. */
    Record *(*first)(const Segment *);
    /* The complete element with this key, position or serial number, or NULL. */
    Record *(*find)(const Segment *, i64 key_or_position);
    /* Returns true if the elements are gone, and their holders are now the caller's. Otherwise some components stay. */
    bool (*remove)(Segment *, const Selection *);
    /* May commit. Afterwards `restore` cannot fail. It fails if the key has been put again. */
    Status (*make_room_again)(Segment *, const Selection *);
    /* Undoes `remove`. Returns true if it takes over the caller's holders. */
    bool (*restore)(Segment *, const Selection *);
    /* May commit, as it does after each element. */
    void (*drop_all)(Segment *);
    /* May commit. Gives back room that has long been too large. */
    void (*shrink)(Segment *);
} Storage;

extern const Storage RING_STORAGE;      /* ring.c: oldest first */
extern const Storage KEYED_STORAGE;     /* keyed.c: smallest key first */
extern const Storage BROADCAST_STORAGE; /* broadcast.c: what subscriptions are yet to read, and the newest */

/* For batches and the fast path, which only a ring has. A position counts from the oldest element. */
static inline u64 *ring_cell_of_serial(const Segment *s, u64 serial) {
    return (u64 *)AT(s, s->h->ring + LINE) + (serial & (s->h->ring_size - 1));
}
static inline u64 *ring_cell(const Segment *s, u64 position) {
    return ring_cell_of_serial(s, s->h->total_in - s->h->count + position);
}
static inline Record *ring_at(const Segment *s, u64 position) { return AT(s, *ring_cell(s, position)); }
/* How many of the newest elements have a cell. A broadcast's history may reach back further than what is staged. */
static inline u64 ring_cells_used(const Segment *s) {
    return s->storage->is_broadcast ? MAX(s->h->count, s->extension->history) : s->h->count;
}
static inline u64 ring_cells_needed(const Segment *s) {
    return ring_cells_used(s) + s->h->reserved + EXTENDED(s, leased);
}

/* ring.c. Its members of Storage, which a broadcast shares. */
Status ring_foresee(Segment *, const Arrival *, Effect *);
Status ring_make_room(Segment *, const Arrival *, Effect);
void ring_add(Segment *, Record *, Effect);
bool ring_remove(Segment *, const Selection *);
Status ring_make_room_again(Segment *, const Selection *);
bool ring_restore(Segment *, const Selection *);
void ring_drop_all(Segment *);
void ring_shrink(Segment *);
/* May commit. Puts the oldest so many in order, if any were restored out of order. Nothing may be claimed. */
void ring_sort(Segment *s, u64 wanted);
void ring_drop_first_unclaimed(Segment *s); /* ring_sort must have put the oldest of them there */

/* broadcast.c. May commit. Lets go of all but the newest so many elements of the history. */
void broadcast_shorten_history(Segment *s, u64 length);

/* free_list.c: the records that the fast path's gets have emptied, for its puts to fill */
static inline u64 fast_path_size(const Segment *s) { /* needs no lock */
    return s->extension ? __atomic_load_n(&s->extension->fast_path_size, __ATOMIC_RELAXED) : 0;
}
#define FREE_LIST_BYTES (3 * MIB / 2)
/* Whether smaller elements may take records of this size, as a ring that is full of them wastes little. */
static inline bool fast_path_may_round_to(const Segment *s, u64 size) {
    u64 capacity = s->h->identity.capacity;
    return capacity && capacity <= FREE_LIST_CELLS && capacity * size <= FREE_LIST_BYTES;
}
/* Whether an element that needs a record of this size gets one of the fast path's. It needs no lock. */
static inline bool fast_path_takes(const Segment *s, u64 size) {
    u64 fast_path = fast_path_size(s);
    return size && (size == fast_path || (size < fast_path && fast_path_may_round_to(s, fast_path)));
}
static inline u64 *free_list_cell(const Segment *s, u64 position) {
    return (u64 *)AT(s, s->extension->free_list + LINE) + position % FREE_LIST_CELLS;
}
Record *free_list_take(Segment *s);          /* the oldest spare. There must be one. */
void free_list_create(Segment *s, u64 size); /* may commit. Without memory for it, there is just no fast path. */
void free_list_add(Segment *s);              /* may commit. Adds a spare record, if there is memory for it. */
void free_list_empty(Segment *s);            /* may commit */
void free_list_remove(Segment *s);           /* may commit. Then there is no fast path. */

/* keyed.c. Drops a key, whether complete, incomplete or leased, and returns whether it was there. */
bool keyed_drop(Segment *s, i64 key);
Record *keyed_entry(const Segment *s, i64 key); /* the complete element, even if it is leased; or NULL */
/* Ends a lease. Returns true if the element is back, and has taken over the caller's holder. */
bool keyed_settle(Segment *s, Record *r, bool is_acked);
/* May commit. If most of a key has been taken, it moves the rest to a record of its own size. */
void keyed_compact(Segment *s, i64 key);

/* index.c. `root` is the root node, or the word of the header that refers to it. */
void *index_find(const Segment *s, u64 root, i64 key); /* or NULL */
/* Calls `stops` on each value, in the order of their keys, and returns the first for which it is true, or NULL. */
void *index_search(const Segment *s, u64 root, bool (*stops)(void *value, void *argument), void *argument);
void *index_first(const Segment *s, u64 root);          /* it must not be empty */
Status index_make_room(Segment *s, u64 *root, i64 key); /* may commit. It must precede index_insert. */
void index_insert(Segment *s, u64 root, i64 key, void *value);
void index_replace(Segment *s, u64 root, i64 key, void *value); /* the key must be there */
void index_remove(Segment *s, u64 *root, i64 key);              /* likewise */

/* record.c */
void record_drop(Segment *s, Record *r, Holders holders); /* frees it with its last holder */
void record_set_flags(Segment *s, Record *r, uint32_t flags);
void ledger_add(Segment *s, const Record *r, bool completes);
void ledger_remove(Segment *s, u64 count, u64 cost);
void ledger_restore(Segment *s, u64 count, u64 cost);

/* copy.c. These need no lock. */
void copy_payload(void *to, const void *from, u64 nbytes);
/* Writes each byte of `to` once: an array in its leading corner, and elsewhere `padding`, which is one item or NULL for
 * zeros. Both arrays are contiguous. */
void copy_padded(char *to, const i64 *to_dims, const char *from, const i64 *from_dims, unsigned rank, u64 item_size,
                 const char *padding);
