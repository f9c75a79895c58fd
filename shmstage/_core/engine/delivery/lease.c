/* Leases. A leased element has left the storage and the ledger, but its ticket can put it back, in one transaction that
 * cannot fail. So the element is always staged, leased or acknowledged, wherever its reader dies. */
#include "delivery.h"

u64 lease_count_attempt(Record *r) {
    if (r->flags <= UINT32_MAX - RECORD_LEASED_ONCE)
        SET_UNJOURNALLED(r->flags, r->flags + RECORD_LEASED_ONCE);
    return r->flags / RECORD_LEASED_ONCE;
}

u64 lease_begin(Segment *s, Ticket *t, const Selection *selection) {
    SET(s, t->flags, selection->is_batch ? WANT_BATCH : 0);
    SET(s, t->elements, selection->count);
    SET_UNJOURNALLED(t->since, os_coarse_now());
    ADD(s, s->extension->leased, selection->count);
    u64 highest = 0;
    for (Record *r = selection->first; r; r = selection->is_batch ? follow(s, r->next_in_batch) : NULL) {
        u64 attempt = lease_count_attempt(r);
        highest = MAX(highest, attempt);
    }
    return highest;
}

void lease_settle(Segment *s, Ticket *t, bool is_acked) {
    Selection leased = {AT(s, t->record), t->elements, .is_batch = t->flags & WANT_BATCH};
    SUBTRACT(s, s->extension->leased, leased.count);
    if (s->storage->has_keys ? !keyed_settle(s, leased.first, is_acked) : is_acked) {
        ticket_become(s, t, leased.is_batch ? TICKET_BATCH : TICKET_VIEW);
        return;
    }
    claim_release(s);
    if (!s->storage->has_keys)
        s->storage->restore(s, &leased);
    ADD(s, s->extension->returned, leased.count);
    s->wakes_watchers = true;
    ticket_hand_back(s, t, leased.is_batch);
}
