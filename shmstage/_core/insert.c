/* Inserting: in one visit for a small record, else reserve, copy without the lock, and commit.
 * Everything that can fail comes before the one transaction that makes the element appear. */
#include "engine.h"

/* What a put does to its key. In a ring it always adds a complete element. */
typedef struct {
    Record *earlier; /* the key's partial puts so far */
    bool completes;
} Effect;

static Status foresee(Segment *s, const Insert *in, Effect *effect) {
    const Header *h = s->h;
    *effect = (Effect){NULL, true};
    if (!is_map(s))
        return ST_OK;
    s->detail = (u64)in->key;
    if (index_find(s, h->complete_index, in->key))
        return ST_DUPLICATE;
    Record *earlier = effect->earlier = index_find(s, h->incomplete_index, in->key);
    u64 arrived = 0;
    for (u64 i = 0; i < mask_words(s); i++) {
        u64 present = earlier ? record_mask(earlier)[i] : 0;
        if (present & in->mask[i])
            return ST_DUPLICATE;
        arrived += (u64)__builtin_popcountll(present | in->mask[i]);
    }
    effect->completes = arrived == h->identity.key_components;
    if (earlier && h->identity.memory_limit && earlier->cost + in->cost > h->identity.memory_limit) {
        s->detail = earlier->cost + in->cost;
        return ST_TOO_LARGE;
    }
    return ST_OK;
}

static bool is_being_written(const Segment *s, const Insert *in) {
    FOR_LIST(s, t, TICKET_RESERVATION)
        for (u64 i = 0; t->key == in->key && i < mask_words(s); i++)
            if (record_mask(AT(s, t->block))[i] & in->mask[i] && peer_is_alive(s, t->owner))
                return true;
    return false;
}

static Status admit(Segment *s, Call *call, const Insert *in, Effect *effect) {
    if (s->h->closed && !call->place)
        return ST_CLOSED;
    Status status = foresee(s, in, effect);
    if (status)
        return status;
    if (is_map(s) && is_being_written(s, in))
        return ST_DUPLICATE;
    Want want = {TICKET_WRITER, 0, effect->completes * in->rows_left, in->cost * in->rows_left, in->cost, in->key};
    return wait_turn(s, call, &want);
}

static Status make_room(Segment *s, const Insert *in, Effect effect) {
    if (!is_map(s))
        return ring_ensure(s);
    return index_make_room(s, effect.completes ? &s->h->complete_index : &s->h->incomplete_index, in->key);
}

static Status new_record(Segment *s, const Insert *in, Record **record) {
    void *block;
    Status status = heap_alloc(s, in->size, true, &block);
    if (status)
        return status;
    Record *r = *record = block;
    SET(s, r->holders, 1);
    SET(s, r->cost, in->cost);
    r->parts = 0;
    r->key = in->key;
    for (u64 i = 0; i < mask_words(s); i++)
        SET(s, record_mask(r)[i], in->mask[i]);
    return ST_OK;
}

/* A call with more rows to insert keeps its place, so it stays ahead and outlasts a close. */
static void move_on(Segment *s, Call *call, const Insert *in) {
    if (call->place && in->rows_left > 1) {
        SET(s, call->place->slots, in->rows_left - 1);
        SET(s, call->place->bytes, (in->rows_left - 1) * in->cost);
    } else {
        wait_leave(s, call);
    }
}

static void add_to_map(Segment *s, Record *r, Effect effect) {
    Header *h = s->h;
    Record *head = effect.earlier;
    if (head) {
        SET(s, r->holders, head->parts);
        SET(s, head->parts, OFFSET(s, r));
        ADD(s, head->cost, r->cost);
        for (u64 i = 0; i < mask_words(s); i++)
            SET(s, record_mask(head)[i], record_mask(head)[i] | record_mask(r)[i]);
    }
    if (effect.completes) {
        if (head) {
            index_remove(s, &h->incomplete_index, r->key);
            SUBTRACT(s, h->incomplete, 1);
        }
        index_insert(s, h->complete_index, head ? head : r);
    } else if (!head) {
        index_insert(s, h->incomplete_index, r);
        ADD(s, h->incomplete, 1);
    }
}

static void add(Segment *s, Record *r, Effect effect) {
    Header *h = s->h;
    ADD(s, h->nbytes, r->cost);
    ADD(s, h->bytes_in, r->cost);
    if (is_map(s))
        add_to_map(s, r, effect);
    else
        *ring_slot(s, h->count) = OFFSET(s, r); /* past the end until `count` grows */
    if (effect.completes) {
        ADD(s, h->count, 1);
        ADD(s, h->total_in, 1);
        s->added = true;
        s->added_key = r->key;
    }
}

Status insert_small(Segment *s, Call *call, void *insert) {
    Insert *in = insert;
    Effect effect;
    Record *r;
    Status status;
    if ((status = admit(s, call, in, &effect)) || (status = make_room(s, in, effect)) ||
        (status = new_record(s, in, &r)))
        return status;
    in->fill(r, in->source);
    add(s, r, effect);
    move_on(s, call, in);
    return ST_OK;
}

Status insert_reserve(Segment *s, Call *call, void *insert) {
    Insert *in = insert;
    Effect effect;
    Record *r;
    Status status;
    if ((status = admit(s, call, in, &effect)) || (status = make_room(s, in, effect)) || (status = ticket_ensure(s)) ||
        (status = new_record(s, in, &r)))
        return status;
    Ticket *t = in->reservation = ticket_new(s, TICKET_RESERVATION, OFFSET(s, r));
    SET(s, t->flags, 0);
    SET(s, t->slots, effect.completes);
    SET(s, t->bytes, in->cost);
    SET(s, t->key, in->key);
    ADD(s, s->h->reserved, t->slots);
    ADD(s, s->h->nbytes, t->bytes);
    move_on(s, call, in);
    return ST_OK;
}

Status insert_commit(Segment *s, Call *call, void *insert) {
    Insert *in = insert;
    Ticket *t = in->reservation;
    if (s->h->closed == CANCELLED)
        return ST_CLOSED;
    Effect effect;
    Status status = foresee(s, in, &effect);
    if (status)
        return status;
    if (effect.completes && !t->slots) {
        /* The key's other components arrived during the copy, so it needs a slot after all. */
        if ((status = wait_turn(s, call, &(Want){TICKET_WRITER, .slots = 1, .key = in->key})))
            return status;
    }
    if (is_map(s) && (status = make_room(s, in, effect)))
        return status;
    Record *r = AT(s, t->block);
    if (r->size & BLOCK_COLD)
        SET(s, r->size, block_size(r));
    reservation_refund(s, t);
    if (in->keep_view)
        ADD(s, r->holders, 1);
    else
        ticket_become(s, t, TICKET_FREE);
    add(s, r, effect);
    if (is_map(s))
        wait_leave(s, call);
    return ST_OK;
}
