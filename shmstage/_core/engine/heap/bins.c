/* Free blocks, sorted by size into eight bins per power of two, most recently freed first.
 * Warm blocks merge only with warm neighbours, and cold with cold, so a warm block always has all its pages. */
#include "heap.h"

enum { FIT_TRIES = 8 };

unsigned bin_of(u64 size) {
    u64 lines = size / LINE;
    if (lines < 8)
        return (unsigned)lines;
    unsigned shift = 60 - (unsigned)__builtin_clzll(lines);
    return MIN(shift * 8 + (unsigned)(lines >> shift), BINS - 1u);
}

Block *block_after(const Segment *s, const Block *b) {
    u64 end = OFFSET(s, b) + block_size(b);
    return end < s->range ? AT(s, end) : NULL;
}

Block *block_before(const Block *b) { return b->before ? (Block *)((char *)b - b->before) : NULL; }

void block_resize(Segment *s, Block *b, u64 size, u64 flags) {
    SET(s, b->size, size | flags);
    Block *after = block_after(s, b);
    if (after)
        SET(s, after->before, size);
}

void bins_remove(Segment *s, Block *b) {
    bool cold = b->size & BLOCK_COLD;
    Bins *bins = &s->h->bins[cold];
    unsigned bin = bin_of(block_size(b));
    if (b->next)
        SET(s, ((Block *)AT(s, b->next))->prev, b->prev);
    if (b->prev)
        SET(s, ((Block *)AT(s, b->prev))->next, b->next);
    else
        SET(s, bins->first[bin], b->next);
    if (!bins->first[bin])
        SET(s, bins->occupied[bin / 64], bins->occupied[bin / 64] & ~((u64)1 << bin % 64));
    if (!cold)
        SUBTRACT(s, s->h->warm, block_size(b));
}

static bool merges(const Block *neighbour, u64 cold) {
    return neighbour && (neighbour->size & (LINE - 1)) == (BLOCK_FREE | cold);
}

Block *bins_insert(Segment *s, Block *b, u64 size, u64 cold) {
    Block *before = block_before(b);
    Block *after = OFFSET(s, b) + size < s->range ? (Block *)((char *)b + size) : NULL;
    if (merges(after, cold)) {
        bins_remove(s, after);
        size += block_size(after);
    }
    if (merges(before, cold)) {
        bins_remove(s, before);
        size += block_size(before);
        b = before;
    }
    block_resize(s, b, size, BLOCK_FREE | cold);

    Bins *bins = &s->h->bins[cold != 0];
    unsigned bin = bin_of(size);
    SET(s, b->next, bins->first[bin]);
    SET(s, b->prev, 0);
    if (b->next)
        SET(s, ((Block *)AT(s, b->next))->prev, OFFSET(s, b));
    else
        SET(s, bins->occupied[bin / 64], bins->occupied[bin / 64] | (u64)1 << bin % 64);
    SET(s, bins->first[bin], OFFSET(s, b));
    if (!cold)
        ADD(s, s->h->warm, size);
    return b;
}

Block *bins_find(const Segment *s, u64 cold, u64 size) {
    const Bins *bins = &s->h->bins[cold != 0];
    unsigned bin = bin_of(size);
    Block *b = follow(s, bins->first[bin]);
    for (unsigned tries = FIT_TRIES; b && tries; b = follow(s, b->next), tries--)
        if (block_size(b) >= size)
            return b;
    for (bin++; bin < BINS; bin = (bin | 63) + 1) {
        u64 larger = bins->occupied[bin / 64] >> bin % 64;
        if (larger)
            return AT(s, bins->first[bin + (unsigned)__builtin_ctzll(larger)]);
    }
    return NULL;
}

Block *bins_largest_warm(const Segment *s, unsigned below) {
    while (below--)
        if (s->h->bins[0].first[below])
            return AT(s, s->h->bins[0].first[below]);
    return NULL;
}
