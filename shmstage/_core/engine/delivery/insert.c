/* Inserting: in one critical section for a small record, and otherwise reserve, copy without the lock, and publish.
 * All that can fail or commit comes first. Then one transaction makes the element appear. */
#include "delivery.h"

static bool needs_capacity(Effect effect) { return effect.completes && !effect.frees_room; }

/* Waits for the call's turn, and makes room in the storage. A call that was in the wait queue before a close still goes
 * on. */
static Status admit(Segment *s, Call *call, const Insert *in, Effect *effect) {
    if (s->h->closed && !call->entry)
        return ST_CLOSED;
    Status status = s->storage->foresee(s, &in->arrival, effect);
    if (status)
        return status;
    if (key_is_being_written(s, &in->arrival))
        return ST_DUPLICATE;
    const Record *replaced = effect->replaced;
    u64 cost = in->arrival.cost - (replaced && !record_is_hidden(replaced) ? MIN(replaced->cost, in->arrival.cost) : 0);
    Want want = {TICKET_WRITER, .elements = needs_capacity(*effect) ? in->elements_left : 0,
                 .bytes = cost * in->elements_left, .next_bytes = cost, .key_or_position = in->arrival.key};
    if ((status = wait_queue_ask(s, call, &want)))
        return status;
    return s->storage->make_room(s, &in->arrival, *effect);
}

static Status new_record(Segment *s, const Insert *in, Record **record) {
    bool is_for_fast_path = fast_path_takes(s, in->size);
    void *block = is_for_fast_path && s->extension->spares ? free_list_take(s) : NULL;
    Status status = block ? ST_OK : heap_alloc(s, is_for_fast_path ? fast_path_size(s) : in->size, true, &block);
    if (status)
        return status;
    Record *r = *record = block;
    SET(s, r->holders, ONE_HOLDER);
    SET(s, r->cost, in->arrival.cost);
    SET_UNJOURNALLED(r->later_parts, 0);
    SET_UNJOURNALLED(r->key, in->arrival.key);
    for (u64 i = 0; i < mask_words(s); i++)
        SET(s, record_mask(r)[i], in->arrival.mask[i]);
    return ST_OK;
}

static void add(Segment *s, Record *r, Effect effect) {
    if (effect.completes && key_is_discarded(s, r->key)) {
        discard_arrival(s, r);
        return;
    }
    s->storage->add(s, r, effect);
    if (effect.completes) {
        s->added = true;
        s->added_key = r->key;
    }
}

/* A call with more elements to insert keeps its entry, so that it stays ahead of later calls and outlasts a close. */
static void move_on(Segment *s, Call *call, const Insert *in) {
    if (call->entry && in->elements_left > 1) {
        SET(s, call->entry->elements, in->elements_left - 1);
        SET(s, call->entry->bytes, (in->elements_left - 1) * in->arrival.cost);
    } else {
        wait_queue_leave(s, call);
    }
}

Status insert_small(Segment *s, Call *call, void *insert) {
    Insert *in = insert;
    Effect effect;
    Record *r;
    Status status;
    if ((status = admit(s, call, in, &effect)) || (status = new_record(s, in, &r)))
        return status;
    in->fill(r, in->source);
    add(s, r, effect);
    fast_path_note_insert(s, in->size);
    move_on(s, call, in);
    if (s->drops_oldest)
        overflow_begin(s);
    return ST_OK;
}

Status insert_reserve(Segment *s, Call *call, void *insert) {
    Insert *in = insert;
    Effect effect;
    Record *r;
    Status status;
    if ((status = admit(s, call, in, &effect)) || (status = ticket_ensure(s)) || (status = new_record(s, in, &r)))
        return status;
    Ticket *t = in->reservation = ticket_new(s, TICKET_RESERVATION, OFFSET(s, r));
    SET(s, t->flags, in->arrival.replaces ? WANT_REPLACE : 0);
    SET(s, t->elements, needs_capacity(effect));
    SET(s, t->bytes, s->drops_oldest ? 0 : in->arrival.cost); /* nothing is dropped for it until it is published */
    SET(s, t->key, in->arrival.key);
    if (s->storage->has_keys)
        reservations_add(s, t);
    ADD(s, s->h->reserved, t->elements);
    ADD(s, s->h->nbytes, t->bytes);
    fast_path_note_insert(s, 0);
    move_on(s, call, in);
    return ST_OK;
}

Status insert_publish(Segment *s, Call *call, void *insert) {
    Insert *in = insert;
    Ticket *t = in->reservation;
    if (s->h->closed == CANCELLED)
        return ST_CLOSED;
    in->arrival.is_reserved = true;
    in->arrival.replaces = t->flags & WANT_REPLACE;
    Effect effect;
    Status status = s->storage->foresee(s, &in->arrival, &effect);
    if (status)
        return status;
    /* If the key's other components have arrived during the copy, or what it was to replace has gone, it needs capacity
     * that was not reserved. */
    if (needs_capacity(effect) && !t->elements &&
        (status = wait_queue_ask(s, call, &(Want){TICKET_WRITER, .elements = 1, .key_or_position = in->arrival.key})))
        return status;
    if ((status = s->storage->make_room(s, &in->arrival, effect)))
        return status;

    Record *r = AT(s, t->record);
    if (r->size & BLOCK_COLD) /* its writer has allocated its pages since */
        SET(s, r->size, block_size(r));
    reservation_refund(s, t);
    if (in->keeps != TICKET_VIEW)
        ticket_become(s, t, in->keeps || ticket_is_pinned(t) ? TICKET_PEEK : TICKET_FREE);
    if (t->kind != TICKET_FREE)
        ADD(s, r->holders, ticket_holders(t));
    if (!in->keeps && t->kind != TICKET_FREE) /* it is kept only for a forked child */
        ticket_decide(s, t, OUTCOME_ABANDONED);
    add(s, r, effect);
    if (in->elements_left <= 1)
        wait_queue_leave(s, call);
    if (s->drops_oldest)
        overflow_begin(s);
    return ST_OK;
}
