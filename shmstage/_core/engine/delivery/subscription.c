/* Subscriptions to a broadcast. Each has the serial number that it reads next, and each record in the ring counts the
 * ordinary subscriptions that are yet to pass it. So no call looks at any subscription but its own. */
#include "delivery.h"

static bool is_ordinary(const Ticket *t) { return !(t->flags & WANT_LATEST); }

/* The oldest element that it could read now. A clear may have moved that past its own serial. */
static u64 first_offered(const Segment *s, const Ticket *t) {
    return s->h->total_in - (is_ordinary(t) ? s->h->count : s->extension->newest != 0);
}

Status subscription_begin(Segment *s, bool latest, Ticket **begun) {
    Status status = ticket_ensure(s);
    if (status)
        return status;
    Ticket *t = *begun = ticket_new(s, TICKET_SUBSCRIPTION, 0);
    SET(s, t->flags, latest ? WANT_LATEST : 0);
    SET(s, t->serial, latest ? first_offered(s, t) : s->h->total_in);
    ADD(s, s->extension->subscriptions, !latest);
    if (s->extension->subscriptions_met < s->extension->awaited_subscriptions) {
        u64 present = 0;
        FOR_LIST(s, each, TICKET_SUBSCRIPTION)
            present++;
        SET(s, s->extension->subscriptions_met, MAX(s->extension->subscriptions_met, present));
    }
    return ST_OK;
}

Want subscription_want(const Segment *s, const Ticket *t) {
    return (Want){TICKET_WATCHER, WANT_PEEK, 1, .key_or_position = (i64)MAX(t->serial, first_offered(s, t))};
}

/* The last to pass a record finds it at the front, since all who are counted in an earlier one are counted in it too.
 */
void subscription_advance(Segment *s, Ticket *t, Record *read) {
    SET(s, t->serial, read->serial + 1);
    if (!is_ordinary(t))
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
    for (Record *r; is_ordinary(t) && (r = s->storage->find(s, subscription_want(s, t).key_or_position));
         journal_commit(s))
        subscription_advance(s, t, r);
    wait_queue_wake_subscribers(s, t);
    SUBTRACT(s, s->extension->subscriptions, is_ordinary(t));
    ticket_become(s, t, TICKET_FREE);
}
