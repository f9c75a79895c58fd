/* Storage for a broadcast: a ring of the elements that some ordinary subscription is yet to read, which alone count
 * against the limits, and beside it the newest element. Elements are found by their serial numbers. */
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
    keep_as_newest(s, r);
}

static Record *find(const Segment *s, i64 serial) {
    u64 oldest = s->h->total_in - s->h->count;
    if ((u64)serial >= s->h->total_in)
        return NULL;
    return (u64)serial >= oldest ? ring_at(s, (u64)serial - oldest) : follow(s, s->extension->newest);
}

static void drop_all(Segment *s) {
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
