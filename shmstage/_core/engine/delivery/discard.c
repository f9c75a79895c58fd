/* Discards. With `or_next`, one of a key that is not there stays pending, as a ticket in an index of its own, until
 * that key is put. */
#include "delivery.h"

Status discard_key(Segment *s, i64 key, bool or_next, bool *was_there) {
    MAY_COMMIT(s);
    Extension *x = s->extension;
    s->wakes_watchers = true; /* one may wait only because this key is leased */
    if ((*was_there = keyed_drop(s, key)) || !or_next)
        return ST_OK;
    Ticket *t = index_find(s, x->discard_index, key);
    if (t) {
        SET(s, t->owner, s->me);
    } else {
        Status status;
        if ((status = index_make_room(s, &x->discard_index, key)) || (status = ticket_ensure(s)))
            return status;
        t = ticket_new(s, TICKET_DISCARD, 0);
        SET(s, t->key, key);
        index_insert(s, x->discard_index, key, t);
        ADD(s, x->discards, 1);
    }
    journal_commit(s);
    wait_queue_hurry_writers(s, key);
    return ST_OK;
}

void discard_end(Segment *s, Ticket *t) {
    index_remove(s, &s->extension->discard_index, t->key);
    SUBTRACT(s, s->extension->discards, 1);
    ticket_become(s, t, TICKET_FREE);
}

void discard_spend(Segment *s, i64 key) { discard_end(s, index_find(s, s->extension->discard_index, key)); }

void discard_arrival(Segment *s, Record *r) {
    discard_spend(s, r->key);
    keyed_drop(s, r->key); /* the parts that came before this one */
    record_drop(s, r, ONE_HOLDER);
}
