/* A map's reservations, by key, in a digital search tree: the bits of a key's hash lead from the root, and each ticket
 * lies somewhere on the path of its own key. The links are in the tickets, so no change allocates, and each takes a
 * few stores. A stored segment may also have reservations of the dead that are not in the tree. */
#include "delivery.h"

/* The link that refers to this ticket, or else the empty one at the end of its key's path. */
static u64 *link_to(const Segment *s, const Ticket *t) {
    u64 *link = &s->h->reservations;
    for (u64 path = reservation_path(t->key); *link && *link != OFFSET(s, t); path <<= 1)
        link = &((Ticket *)AT(s, *link))->children[path >> 63];
    return link;
}

void reservations_add(Segment *s, Ticket *t) {
    SET(s, t->children[0], 0);
    SET(s, t->children[1], 0);
    SET(s, *link_to(s, t), OFFSET(s, t));
}

/* Any leaf below the ticket can take its place. */
void reservations_remove(Segment *s, Ticket *t) {
    u64 *link = link_to(s, t), *leaf_link = link;
    if (!*link)
        return;
    Ticket *leaf = t;
    for (; leaf->children[0] || leaf->children[1]; leaf = AT(s, *leaf_link))
        leaf_link = &leaf->children[!leaf->children[0]];
    SET(s, *leaf_link, 0);
    if (leaf == t)
        return;
    SET(s, leaf->children[0], t->children[0]);
    SET(s, leaf->children[1], t->children[1]);
    SET(s, *link, OFFSET(s, leaf));
}

bool reservations_any(const Segment *s, i64 key, ReservationTest *test, const void *argument) {
    u64 path = reservation_path(key);
    for (const Ticket *t = follow(s, s->h->reservations); t; t = follow(s, t->children[path >> 63]), path <<= 1)
        if (t->key == key && (!test || test(s, t, argument)))
            return true;
    return false;
}
