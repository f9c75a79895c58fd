/* Changes to the stream as a whole: close and clear. */
#include "delivery.h"

void stream_close(Segment *s, bool cancel) {
    Header *h = s->h;
    if (!h->closed) {
        SET(s, h->closed_by, peer_of(s, s->me)->pid);
        SET(s, h->closed_at, os_wall_time());
    }
    SET(s, h->closed, MAX(h->closed, (u64)(cancel ? CANCELLED : CLOSED)));
}

/* This takes many transactions, yet must seem to be one. So the first sets `clearing`, and if we are killed, the next
 * holder finishes the job before it does anything else. */
void stream_clear(Segment *s) {
    MAY_COMMIT(s);
    SET(s, s->h->clearing, 1);
    if (s->extension)
        ADD(s, s->extension->clears, 1);
    claim_release(s);
    journal_commit(s);
    s->storage->drop_all(s);
    for (journal_commit(s); EXTENDED(s, discards); journal_commit(s))
        discard_end(s, index_first(s, s->extension->discard_index));
    SET(s, s->h->clearing, 0);
    journal_commit(s);
}
