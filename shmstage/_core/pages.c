/* Giving pages back. A block is first retired, and only once that has committed are its pages
 * punched out, in short steps that any peer can continue. Then it is free, and cold. */
#include "engine.h"

#define PURGE_STEP (4 * MIB)
#define WORTH_RETIRING (8 * KIB)
#define PEAK_WINDOW (1000 * MILLISECOND)
#define IDLE_SLACK (1 * MIB)

/* While it is retired, a block's `prev` says how far the punching has come. */
void pages_retire(Segment *s, Block *b) {
    SET(s, b->size, block_size(b) | BLOCK_COLD);
    SET(s, b->prev, OFFSET(s, b) + LINE);
    SET(s, b->next, s->h->purging);
    SET(s, s->h->purging, OFFSET(s, b));
}

void pages_keep_at_most(Segment *s, u64 committed) {
    Header *h = s->h;
    while (h->used + h->warm > committed) {
        Block *b = bins_largest_warm(s, BINS);
        if (!b || block_size(b) < WORTH_RETIRING)
            return;
        u64 size = block_size(b);
        u64 excess = round_up(h->used + h->warm - committed, 8 * WORTH_RETIRING);
        bins_remove(s, b);
        if (excess < size) {
            Block *tail = (Block *)((char *)b + size - excess);
            block_resize(s, tail, excess, 0);
            bins_insert(s, b, size - excess, 0);
            b = tail;
        }
        pages_retire(s, b);
        journal_commit(s);
    }
}

/* Retires what the last two windows did not need. */
void pages_retire_idle(Segment *s, u64 now) {
    Header *h = s->h;
    u64 elapsed = now - h->peak_since;
    if (elapsed < PEAK_WINDOW)
        return;
    SET(s, h->last_peak, elapsed < 3 * PEAK_WINDOW ? h->peak : h->used);
    SET(s, h->peak, h->used);
    SET(s, h->peak_since, now);
    journal_commit(s);
    u64 keep = h->last_peak + h->last_peak / 3 + IDLE_SLACK;
    if (h->used + h->warm > keep) {
        heap_flush_quick(s);
        pages_keep_at_most(s, keep);
    }
}

/* The page of a header that a merge has swallowed. */
static void punch_seam(Segment *s, const Block *merged, u64 seam) {
    u64 start = OFFSET(s, merged), page = seam & ~(os_page() - 1);
    os_punch(s, MAX(page, start + LINE), MIN(page + os_page(), start + block_size(merged)));
}

void pages_purge_step(Segment *s) {
    Block *b = AT(s, s->h->purging);
    u64 start = OFFSET(s, b), end = start + block_size(b);
    u64 stop = MIN(round_up(b->prev + 1, PURGE_STEP), end);
    os_punch(s, b->prev, stop);
    if (stop < end) {
        SET(s, b->prev, stop);
        journal_commit(s);
        return;
    }
    SET(s, s->h->purging, b->next);
    b = bins_insert(s, b, end - start, BLOCK_COLD);
    journal_commit(s);
    punch_seam(s, b, start);
    punch_seam(s, b, end);
}
