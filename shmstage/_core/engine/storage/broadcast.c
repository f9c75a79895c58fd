/* Storage for a broadcast: a ring of the elements that some ordinary subscription is yet to read, which alone count
 * against the limits, and beside it the newest element. The same ring has the history: the newest elements, as far back
 * as a subscription with a depth may read. Elements are found by their serial numbers. */
#include "storage.h"

static void keep_as_newest(Segment *s, Record *r) {
    Record *old = follow(s, s->extension->newest);
    SET(s, s->extension->newest, r ? OFFSET(s, r) : 0);
    if (old)
        record_drop(s, old, ONE_HOLDER);
}

static void add(Segment *s, Record *r, Effect effect) {
    ring_add(s, r, effect);
    SET_UNJOURNALLED(r->unread_by, s->extension->subscriptions);
    if (r->unread_by)
        ADD(s, r->holders, ONE_HOLDER);
    else
        ledger_remove(s, 1, r->cost);
    if (s->extension->with_depth || s->extension->history) {
        ADD(s, r->holders, ONE_HOLDER);
        ADD(s, s->extension->history, 1);
    }
    keep_as_newest(s, r);
}

static Record *find(const Segment *s, i64 serial) {
    u64 oldest = s->h->total_in - ring_cells_used(s);
    if ((u64)serial >= s->h->total_in)
        return NULL;
    return (u64)serial >= oldest ? AT(s, *ring_cell_of_serial(s, (u64)serial)) : follow(s, s->extension->newest);
}

void broadcast_shorten_history(Segment *s, u64 length) {
    MAY_COMMIT(s);
    for (Extension *x = s->extension; x->history > length; journal_commit(s)) {
        record_drop(s, AT(s, *ring_cell_of_serial(s, s->h->total_in - x->history)), ONE_HOLDER);
        SUBTRACT(s, x->history, 1);
    }
}

static void drop_all(Segment *s) {
    broadcast_shorten_history(s, 0);
    ring_drop_all(s);
    keep_as_newest(s, NULL);
}

const Storage BROADCAST_STORAGE = {.is_broadcast = true,
                                   .foresee = ring_foresee,
                                   .make_room = ring_make_room,
                                   .add = add,
                                   .find = find,
                                   .remove = ring_remove,
                                   .make_room_again = ring_make_room_again,
                                   .restore = ring_restore,
                                   .drop_all = drop_all,
                                   .shrink = ring_shrink};
