/* The counts for those who look without the lock. What a critical section shows leaves out all that the fast path has
 * ever moved, and whoever looks adds that. So the sum is right whether or not the ledger has caught up with the fast
 * path. */
#include "engine.h"

enum { TRIES = 64 };

void counts_show(Segment *s) {
    Header *h = s->h;
    Progress in = {0}, out = {0};
    if (s->extension) {
        in = s->extension->counted[SIDE_PUT];
        out = s->extension->counted[SIDE_GET];
    }
    STORE(h->shown.size, h->count - h->claimed - (in.elements - out.elements));
    STORE(h->shown.incomplete, h->incomplete);
    STORE(h->shown.nbytes, h->nbytes - h->claimed_bytes - (in.bytes - out.bytes));
    STORE(h->shown.total_in, h->total_in - in.elements);
    STORE(h->shown.total_out, h->total_out - out.elements);
    STORE(h->shown.closed, h->closed);
}

u64 counts_total(const Segment *s, SideKind side) {
    return (side == SIDE_PUT ? LOAD(s->h->shown.total_in) : LOAD(s->h->shown.total_out)) +
           (s->extension ? LOAD(s->extension->sides[side].elements) : 0);
}

/* The writers' part is read between two readings of the readers'. If those agree, the size is one that it really had.
 * If they never do, it errs low. */
Counts counts_now(const Segment *s) {
    const Header *h = s->h;
    for (unsigned tries = TRIES;;) {
        u64 size = LOAD(h->shown.size), taken = counts_total(s, SIDE_GET);
        Progress in = fast_path_progress(s, SIDE_PUT), out = fast_path_progress(s, SIDE_GET);
        Counts now = {.size = MAX((i64)(size + in.elements - out.elements), 0),
                      .nbytes = MAX((i64)(LOAD(h->shown.nbytes) + in.bytes - out.bytes), 0),
                      .total_in = LOAD(h->shown.total_in) + in.elements,
                      .total_out = LOAD(h->shown.total_out) + out.elements,
                      .bytes_in = h->bytes_in + in.bytes,
                      .bytes_out = h->bytes_out + out.bytes};
        if ((now.total_out == taken && LOAD(h->shown.size) == size) || !--tries)
            return now;
    }
}

u64 counts_leased(const Segment *s) {
    u64 leased = EXTENDED(s, leased);
    return leased - (leased && fast_path_acked(s));
}

/* Elements that have left for good. A lease that keeps coming back is no progress. */
static u64 total_finished(const Segment *s, Counts now) { return now.total_out - counts_leased(s); }

bool counts_keep_returning(const Segment *s, Counts now) {
    return total_finished(s, now) == LOAD(s->h->noted_out) && EXTENDED(s, returned) != LOAD(s->h->noted_returned) &&
           now.size + counts_leased(s);
}

/* A call that comes long after the last note takes a note first. So whatever has changed since did so soon after it. */
Activity counts_activity(const Segment *s, Counts now) {
    const Header *h = s->h;
    u64 noted_at = LOAD(h->noted_at);
    bool was_read = total_finished(s, now) != LOAD(h->noted_out), was_written = now.total_in != LOAD(h->noted_in);
    return (Activity){was_read ? noted_at : LOAD(h->read_at), was_read || was_written ? noted_at : LOAD(h->moved_at)};
}

void counts_note(Segment *s) {
    Header *h = s->h;
    Counts counts = counts_now(s);
    Activity last = counts_activity(s, counts);
    u64 now = os_now();
    bool is_returning = counts_keep_returning(s, counts);
    if (!is_returning)
        STORE(h->noted_returned, EXTENDED(s, returned));
    STORE(h->read_at, (counts.size || is_returning) && last.read_at ? last.read_at : now);
    STORE(h->moved_at, last.moved_at ? last.moved_at : now);
    STORE(h->noted_in, counts.total_in);
    STORE(h->noted_out, total_finished(s, counts));
    STORE(h->noted_at, now);
}
