/* A ring that drops its oldest elements. An element is first added, and then the limits are restored.
 * That may take many transactions, yet must seem to be one with the insert. So the insert sets `overflowing`, and if
 * we are killed, the next holder finishes the job before it does anything else. */
#include "delivery.h"

static bool is_over_a_limit(const Header *h) {
    u64 capacity = h->identity.capacity, limit = h->identity.memory_limit, unclaimed = h->count - h->claimed;
    return unclaimed > 1 && ((capacity && unclaimed > capacity) || (limit && h->nbytes - h->claimed_bytes > limit));
}

void overflow_begin(Segment *s) {
    if (!is_over_a_limit(s->h))
        return;
    SET(s, s->extension->overflowing, 1);
    journal_commit(s);
    overflow_finish(s);
}

/* Elements that have come back from leases may be out of order. A claim is then made anew, of the oldest. */
static void sort_through_first_unclaimed(Segment *s) {
    if (s->h->claimed) {
        claim_release(s);
        journal_commit(s);
        ring_sort(s, s->extension->disordered);
        claim_extend(s);
    } else {
        ring_sort(s, 1);
    }
}

void overflow_finish(Segment *s) {
    MAY_COMMIT(s);
    Extension *x = s->extension;
    for (; is_over_a_limit(s->h); journal_commit(s)) {
        if (x->disordered > s->h->claimed)
            sort_through_first_unclaimed(s);
        if (is_over_a_limit(s->h))
            ring_drop_first_unclaimed(s);
    }
    SET(s, x->overflowing, 0);
    journal_commit(s);
}
