/* The heap: blocks, and the pages under them. Everything here needs the lock.
 * A function that "may commit" must be called between transactions, which the tests' build asserts. */
#pragma once

#include "engine/base/base.h"

#define SMALL_BLOCK ((u64)(QUICK_CLASSES - 1) * LINE) /* the largest that has a quick list */

static inline u64 block_size(const void *block) { return *(const u64 *)block & ~(u64)(LINE - 1); }
static inline void prefetch_block(const void *block, u64 size) { prefetch(block, MIN(size / LINE, 4)); }

/* heap.c */

/* May commit, and then opens a transaction that holds the allocation. A rollback needs the block's first four words,
 * so set those through the journal. The rest may be written without it.
 * With `may_stay_cold`, a large block may come marked BLOCK_COLD, and the caller allocates its pages outside the lock.
 * Such a block can span several free ones, whose heads a rollback needs: journal all that is past its first cache line.
 */
Status heap_alloc(Segment *s, u64 size, bool may_stay_cold, void **block);
/* Commit before the next allocation, whose unjournalled stores a rollback could not undo. */
void heap_free(Segment *s, void *block);
/* Adds a chain of any length to the garbage, in two stores. */
void heap_free_later(Segment *s, Block *first, Block *last);
void heap_collect_garbage(Segment *s);               /* may commit */
bool heap_window_is_over(const Segment *s, u64 now); /* in which it notes the peak of what is in use */
void heap_retire_idle(Segment *s, u64 now); /* may commit. Begins a window, and retires what the last did not need. */
void heap_retire_all_free(Segment *s);      /* may commit */

/* pages.c */
void pages_retire(Segment *s, Block *b);        /* `b` is in no bin or list */
void pages_keep_at_most(Segment *s, u64 bytes); /* may commit. Retires warm blocks until used + warm <= bytes. */
void pages_purge_step(Segment *s);              /* may commit. There must be a retired block. */

/* bins.c. `cold` is BLOCK_COLD or 0. */
unsigned bin_of(u64 size);
void bins_remove(Segment *s, Block *b);
Block *bins_insert(Segment *s, Block *b, u64 size, u64 cold); /* `b->before` must be right. Returns the merged block. */
Block *bins_find(const Segment *s, u64 cold, u64 size);       /* one of at least `size`, or NULL */
Block *bins_largest_warm(const Segment *s, unsigned below);   /* the first of the highest bin under `below`, or NULL */
void block_resize(Segment *s, Block *b, u64 size, u64 flags);
Block *block_after(const Segment *s, const Block *b); /* NULL for the last */
Block *block_before(const Block *b);                  /* NULL for the first */
