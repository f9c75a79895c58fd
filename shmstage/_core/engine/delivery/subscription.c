/* Subscriptions to a broadcast. Each has the serial number that it reads next, and each record in the ring counts the
 * ordinary subscriptions that are yet to pass it. So no call looks at any subscription but its own, unless some
 * have a depth. */
#include "delivery.h"

/* The oldest element that it could read now. A clear may have moved that past its own serial. */
static u64 first_offered(const Segment *s, const Ticket *t) {
    const Extension *x = s->extension;
    return s->h->total_in - (t->flags & WANT_DEPTH    ? MIN(t->elements, x->history)
                             : t->flags & WANT_LATEST ? x->newest != 0
                                                      : s->h->count);
}

Status subscription_begin(Segment *s, bool latest, u64 depth, Ticket **begun) {
    Status status = ticket_ensure(s);
    if (status)
        return status;
    Ticket *t = *begun = ticket_new(s, TICKET_SUBSCRIPTION, 0);
    SET(s, t->flags, depth ? WANT_DEPTH : latest ? WANT_LATEST : 0);
    SET(s, t->elements, depth);
    SET(s, t->serial, t->flags & WANT_LATEST ? first_offered(s, t) : s->h->total_in);
    ADD(s, s->extension->subscriptions, subscription_is_ordinary(t));
    ADD(s, s->extension->with_depth, depth != 0);
    if (s->extension->subscriptions_met < s->extension->awaited_subscriptions) {
        u64 present = 0;
        FOR_LIST(s, each, TICKET_SUBSCRIPTION)
            present++;
        SET(s, s->extension->subscriptions_met, MAX(s->extension->subscriptions_met, present));
    }
    return ST_OK;
}

/* The element that each has read last stays too, so that its read can be undone. */
void subscriptions_trim_history(Segment *s) {
    u64 wanted = 0;
    for (Ticket *t = ticket_first(s, TICKET_SUBSCRIPTION); t && wanted < s->extension->history; t = follow(s, t->next))
        if (t->flags & WANT_DEPTH)
            wanted = MAX(wanted, MIN(t->elements, s->h->total_in - t->serial + 1));
    broadcast_shorten_history(s, wanted);
}

Want subscription_want(const Segment *s, const Ticket *t) {
    return (Want){TICKET_WATCHER, WANT_PEEK, 1, .key_or_position = (i64)MAX(t->serial, first_offered(s, t))};
}

/* The last to pass a record finds it at the front, since all who are counted in an earlier one are counted in it too.
 */
void subscription_advance(Segment *s, Ticket *t, Record *read) {
    SET(s, t->serial, read->serial + 1);
    if (!subscription_is_ordinary(t))
        return;
    if (read->unread_by > 1) {
        SUBTRACT(s, read->unread_by, 1);
        return;
    }
    s->storage->remove(s, &(Selection){read, .count = 1});
    record_drop(s, read, ONE_HOLDER);
}

void subscription_end(Segment *s, Ticket *t) {
    MAY_COMMIT(s);
    for (Record *r; subscription_is_ordinary(t) && (r = s->storage->find(s, subscription_want(s, t).key_or_position));
         journal_commit(s))
        subscription_advance(s, t, r);
    wait_queue_wake_subscribers(s, t);
    SUBTRACT(s, s->extension->subscriptions, subscription_is_ordinary(t));
    SUBTRACT(s, s->extension->with_depth, (t->flags & WANT_DEPTH) != 0);
    ticket_become(s, t, TICKET_FREE);
}
