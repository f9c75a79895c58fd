/* Claims. While the first reader waits for a batch, the elements that it has so far stop counting against the limits.
 * That is how a batch can be larger than the capacity. They stay in the ring, so the reader's death loses none. */
#include "delivery.h"

void claim_release(Segment *s) {
    if (s->h->claimed) {
        SET(s, s->h->claimed, 0);
        SET(s, s->h->claimed_bytes, 0);
        s->wakes_watchers = true;
    }
}

/* The first reader that is not absent, if it wants a batch. Absent ones before it then go to the end of the wait queue.
 */
static const Ticket *claimant(Segment *s) {
    u64 now = os_coarse_now();
    Ticket *reader = ticket_first(s, TICKET_READER);
    for (; reader && ticket_is_absent(s, reader, now); reader = follow(s, reader->next))
        if (s->h->claimed) {
            claim_release(s);
            journal_commit(s);
        }
    if (!reader || !(reader->flags & WANT_BATCH))
        return NULL;
    for (Ticket *absent; (absent = ticket_first(s, TICKET_READER)) != reader; journal_commit(s))
        ticket_become(s, absent, TICKET_READER);
    return reader;
}

/* Whoever holds the lock does this for the reader, which can then sleep until its batch is whole. */
void claim_extend(Segment *s) {
    MAY_COMMIT(s);
    Header *h = s->h;
    const Ticket *reader = claimant(s);
    if (!reader)
        return;
    u64 claimed = h->claimed, bytes = h->claimed_bytes;
    for (; claimed < MIN(reader->elements, h->count); claimed++)
        bytes += ring_at(s, claimed)->cost;
    if (stream_has_ended(s)) {
        claim_release(s);
    } else if (claimed > h->claimed) {
        SET(s, h->claimed, claimed);
        SET(s, h->claimed_bytes, bytes);
    }
    journal_commit(s);
}
