/* Giving pages back, which no rollback can undo. So a block is first retired, and only once that has committed is it
 * purged of its pages, in short steps that any peer can continue. Then it is free, and cold. */
#include "heap.h"

#define PURGE_STEP (4 * MIB)
#define WORTH_RETIRING (8 * KIB)

void pages_retire(Segment *s, Block *b) {
    SET(s, b->size, block_size(b) | BLOCK_COLD);
    SET(s, b->purged_to, OFFSET(s, b) + LINE);
    SET(s, b->next, s->h->retired);
    SET(s, s->h->retired, OFFSET(s, b));
}

void pages_keep_at_most(Segment *s, u64 bytes) {
    MAY_COMMIT(s);
    Header *h = s->h;
    while (h->used + h->warm > bytes) {
        Block *b = bins_largest_warm(s, BINS);
        if (!b || block_size(b) < WORTH_RETIRING)
            return;
        u64 size = block_size(b);
        u64 excess = round_up(h->used + h->warm - bytes, 8 * WORTH_RETIRING);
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

/* Where two blocks have merged, the page with the head of the second is no longer needed. */
static void punch_seam(Segment *s, const Block *merged, u64 seam) {
    u64 start = OFFSET(s, merged), page = seam & ~(os_page() - 1);
    os_punch(s, MAX(page, start + LINE), MIN(page + os_page(), start + block_size(merged)));
}

void pages_purge_step(Segment *s) {
    MAY_COMMIT(s);
    Block *b = AT(s, s->h->retired);
    u64 start = OFFSET(s, b), end = start + block_size(b);
    u64 stop = MIN(round_up(b->purged_to + 1, PURGE_STEP), end);
    os_punch(s, b->purged_to, stop);
    if (stop < end) {
        SET(s, b->purged_to, stop);
        journal_commit(s);
        return;
    }
    SET(s, s->h->retired, b->next);
    b = bins_insert(s, b, end - start, BLOCK_COLD);
    journal_commit(s);
    punch_seam(s, b, start);
    punch_seam(s, b, end);
}
