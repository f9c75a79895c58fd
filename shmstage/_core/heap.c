/* Allocation. It prefers, in order: a small block of the same size that was never merged, a warm
 * block, and only then cold pages. The first four words of a new block must be set through the
 * journal, as a rollback needs them. So must all past the first line of a block that may stay cold,
 * which can span several free blocks. The rest is the caller's to write freely. */
#include "engine.h"

#define QUICK_BYTES (1 * MIB)
#define GROWTH (128 * KIB)
enum { RUN_BLOCKS = 6, RUN_TRIES = 16 };

/* Takes `size` bytes from the free blocks that start at `first`, and frees what is left over. */
static void carve(Segment *s, Block *first, u64 size, u64 flags) {
    u64 taken = 0, last_cold = 0;
    for (Block *b = first; taken < size; b = block_after(s, b)) {
        bins_remove(s, b);
        taken += block_size(b);
        last_cold = b->size & BLOCK_COLD;
    }
    block_resize(s, first, size, flags);
    if (taken > size)
        bins_insert(s, block_after(s, first), taken - size, last_cold);
}

static bool starts_run(const Segment *s, const Block *b, u64 size) {
    u64 found = 0;
    for (unsigned n = RUN_BLOCKS; n && b && b->size & BLOCK_FREE; n--, b = block_after(s, b))
        if ((found += block_size(b)) >= size)
            return true;
    return false;
}

/* Adjacent free blocks that add up to `size`, with as many warm bytes as a short search finds. */
static Block *find_run(const Segment *s, u64 size) {
    Block *b = bins_largest_warm(s, BINS);
    for (unsigned tries = RUN_TRIES; b && tries; tries--) {
        if (starts_run(s, b, size))
            return b;
        if (starts_run(s, block_before(b), size))
            return block_before(b);
        b = b->next ? AT(s, b->next) : bins_largest_warm(s, bin_of(block_size(b)));
    }
    b = bins_find(s, BLOCK_COLD, size);
    return b && starts_run(s, block_before(b), size) ? block_before(b) : b;
}

static void count_use(Segment *s, u64 size) {
    Header *h = s->h;
    ADD(s, h->used, size);
    if (h->used > h->peak)
        SET(s, h->peak, h->used);
}

/* Fragments may add a third to the recent peak of what is in use. Past that they pay for growth. */
static void limit_fragments(Segment *s, u64 growth) {
    Header *h = s->h;
    u64 peak = MAX(MAX(h->peak, h->last_peak), h->used + growth);
    pages_keep_at_most(s, peak + peak / 3 + 2 * MIB - growth);
}

/* Adds a warm block of at least `size` bytes. */
static Status warm_up(Segment *s, u64 size) {
    Block *b = find_run(s, size);
    if (!b)
        return ST_NO_RANGE;
    if (!os_commit(s, OFFSET(s, b), size + LINE))
        return ST_NO_SPACE;
    carve(s, b, size, 0);
    bins_insert(s, b, size, 0);
    journal_commit(s);
    return ST_OK;
}

/* Committing a large block takes long, so its writer does that outside the lock. */
static Status alloc_cold(Segment *s, u64 size, void **block) {
    Block *b = find_run(s, size);
    if (!b)
        return ST_NO_RANGE;
    if (size > os_free_bytes(s) + s->h->warm || !os_commit(s, OFFSET(s, b) + size, LINE) ||
        !os_commit(s, OFFSET(s, b), sizeof(Record) + MASK_WORDS * sizeof(u64)))
        return ST_NO_SPACE;
    carve(s, b, size, BLOCK_COLD);
    count_use(s, size);
    *block = b;
    return ST_OK;
}

Status heap_alloc(Segment *s, u64 size, bool may_stay_cold, void **block) {
    Header *h = s->h;
    if (size <= SMALL_RECORD && h->quick[size / LINE]) {
        s->quick = &h->quick[size / LINE];
        Block *b = *block = AT(s, *s->quick);
        prefetch_block(b, size);
        SET(s, *s->quick, b->next);
        SUBTRACT(s, h->cached, size);
        return ST_OK;
    }
    Block *b = bins_find(s, 0, size);
    if (!b && h->cached) {
        heap_flush_quick(s);
        b = bins_find(s, 0, size);
    }
    if (!b) {
        s->detail = size;
        limit_fragments(s, size);
        if (may_stay_cold && size > GROWTH)
            return alloc_cold(s, size, block);
        Status status = warm_up(s, MAX(size, GROWTH));
        if (status && (size >= GROWTH || (status = warm_up(s, size))))
            return status;
        b = bins_find(s, 0, size);
    }
    carve(s, b, size, 0);
    count_use(s, size);
    *block = b;
    return ST_OK;
}

static void free_and_merge(Segment *s, Block *b) {
    SUBTRACT(s, s->h->used, block_size(b));
    if (b->size & BLOCK_COLD)
        pages_retire(s, b);
    else
        bins_insert(s, b, block_size(b), 0);
}

/* Commit before the next allocation: a rollback could not restore what its user overwrites. */
void heap_free(Segment *s, void *block) {
    Header *h = s->h;
    Block *b = block;
    u64 size = block_size(b);
    if (size > SMALL_RECORD || h->cached + size > QUICK_BYTES) {
        free_and_merge(s, b);
        return;
    }
    s->quick = &h->quick[size / LINE];
    SET(s, b->next, *s->quick);
    SET(s, *s->quick, OFFSET(s, b));
    ADD(s, h->cached, size);
}

/* Frees a chain of any length in a transaction of fixed size. */
void heap_free_later(Segment *s, Block *first, Block *last) {
    SET(s, last->next, s->h->garbage);
    SET(s, s->h->garbage, OFFSET(s, first));
}

void heap_collect(Segment *s) {
    for (Block *b; (b = follow(s, s->h->garbage)); journal_commit(s)) {
        SET(s, s->h->garbage, b->next);
        heap_free(s, b);
    }
}

void heap_flush_quick(Segment *s) {
    Header *h = s->h;
    for (u64 *first = h->quick; h->cached && first < h->quick + QUICK_CLASSES; first++)
        for (Block *b; (b = follow(s, *first)); journal_commit(s)) {
            SET(s, *first, b->next);
            SUBTRACT(s, h->cached, block_size(b));
            free_and_merge(s, b);
        }
}
