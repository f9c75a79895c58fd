/* Allocation. A new page costs about ten times as much as a used one. So it prefers, in order: a block of the same size
 * from a quick list, a warm block, and only then cold pages. */
#include "heap.h"

#define QUICK_BYTES (1 * MIB)
#define GROWTH (128 * KIB) /* the least that is warmed at a time, and the most that is warmed under the lock */
#define PEAK_WINDOW (1000 * MILLISECOND)
#define IDLE_SLACK (1 * MIB)
enum { RUN_BLOCKS = 6, RUN_TRIES = 16 }; /* a run is several adjacent free blocks, warm and cold by turns */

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

/* The heap is about to grow although it has warm blocks, because each is too small. It retires some of them, so that
 * its pages stay within 4/3 of the recent peak of what is in use. */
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
    if (!os_allocate(s, OFFSET(s, b), size + LINE))
        return ST_NO_SPACE;
    carve(s, b, size, 0);
    bins_insert(s, b, size, 0);
    journal_commit(s);
    return ST_OK;
}

/* Allocating many pages takes long, so the writer does that outside the lock. Here we allocate only those that are
 * written under it: the record's head and mask, and the head of the next block. */
static Status alloc_cold(Segment *s, u64 size, void **block) {
    Block *b = find_run(s, size);
    if (!b)
        return ST_NO_RANGE;
    if (size > os_free_bytes(s) + s->h->warm || !os_allocate(s, OFFSET(s, b) + size, LINE) ||
        !os_allocate(s, OFFSET(s, b), sizeof(Record) + MASK_WORDS * sizeof(u64)))
        return ST_NO_SPACE;
    carve(s, b, size, BLOCK_COLD);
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

static void flush_quick_lists(Segment *s) {
    Header *h = s->h;
    for (u64 *first = h->quick; h->cached && first < h->quick + QUICK_CLASSES; first++)
        for (Block *b; (b = follow(s, *first)); journal_commit(s)) {
            SET(s, *first, b->next);
            SUBTRACT(s, h->cached, block_size(b));
            free_and_merge(s, b);
        }
}

Status heap_alloc(Segment *s, u64 size, bool may_stay_cold, void **block) {
    MAY_COMMIT(s);
    Header *h = s->h;
    if (size <= SMALL_BLOCK && h->quick[size / LINE]) {
        s->last_quick_list = &h->quick[size / LINE];
        Block *b = *block = AT(s, *s->last_quick_list);
        prefetch_block(b, size);
        SET(s, *s->last_quick_list, b->next);
        SUBTRACT(s, h->cached, size);
        return ST_OK;
    }
    Block *b = bins_find(s, 0, size);
    if (!b && h->cached) {
        flush_quick_lists(s);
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

void heap_free(Segment *s, void *block) {
    Header *h = s->h;
    Block *b = block;
    u64 size = block_size(b);
    if (size > SMALL_BLOCK || h->cached + size > QUICK_BYTES) {
        free_and_merge(s, b);
        return;
    }
    s->last_quick_list = &h->quick[size / LINE];
    SET(s, b->next, *s->last_quick_list);
    SET(s, *s->last_quick_list, OFFSET(s, b));
    ADD(s, h->cached, size);
}

void heap_free_later(Segment *s, Block *first, Block *last) {
    SET(s, last->next, s->h->garbage);
    SET(s, s->h->garbage, OFFSET(s, first));
}

void heap_collect_garbage(Segment *s) {
    MAY_COMMIT(s);
    for (Block *b; (b = follow(s, s->h->garbage)); journal_commit(s)) {
        SET(s, s->h->garbage, b->next);
        heap_free(s, b);
    }
}

bool heap_window_is_over(const Segment *s, u64 now) { return now - s->h->peak_since >= PEAK_WINDOW; }

void heap_retire_idle(Segment *s, u64 now) {
    MAY_COMMIT(s);
    Header *h = s->h;
    u64 elapsed = now - h->peak_since;
    SET(s, h->last_peak, elapsed < 3 * PEAK_WINDOW ? h->peak : h->used);
    SET(s, h->peak, h->used);
    SET(s, h->peak_since, now);
    journal_commit(s);
    u64 keep = h->last_peak + h->last_peak / 3 + IDLE_SLACK;
    if (h->used + h->warm > keep) {
        flush_quick_lists(s);
        pages_keep_at_most(s, keep);
    }
}

void heap_retire_all_free(Segment *s) {
    MAY_COMMIT(s);
    flush_quick_lists(s);
    pages_keep_at_most(s, 0);
}
