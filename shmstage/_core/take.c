/* Reading: one transaction moves an element, or a whole batch, from the container to the reader. */
#include "engine.h"

#include <string.h>

static Status check_components(Segment *s, const Take *tk) {
    s->detail = (u64)tk->record->key;
    for (u64 i = 0; i < mask_words(s); i++)
        if (tk->mask[i] & ~record_mask(tk->record)[i])
            return ST_TAKEN;
    return ST_OK;
}

static void refund(Segment *s, u64 count, u64 cost) {
    Header *h = s->h;
    SUBTRACT(s, h->count, count);
    ADD(s, h->total_out, count);
    SUBTRACT(s, h->nbytes, cost);
    ADD(s, h->bytes_out, cost);
}

/* Returns whether the key is gone. */
static bool remove_components(Segment *s, Record *r, const u64 *mask) {
    if (memcmp(record_mask(r), mask, mask_words(s) * sizeof(u64)) == 0) {
        index_remove(s, &s->h->complete_index, r->key);
        refund(s, 1, r->cost);
        return true;
    }
    u64 cost = 0;
    Field *f;
    FOR_PARTS(s, part, r)
        FOR_FIELDS(s, f, part)
            cost += mask_has(mask, f->index) ? field_cost(f) : 0;
    for (u64 i = 0; i < mask_words(s); i++)
        SET(s, record_mask(r)[i], record_mask(r)[i] & ~mask[i]);
    SUBTRACT(s, r->cost, cost);
    refund(s, 0, cost);
    return false;
}

static void remove_front(Segment *s, u64 count, bool as_batch) {
    u64 cost = 0;
    for (u64 i = 0; i < count; i++) {
        Record *r = ring_at(s, i);
        cost += r->cost;
        if (as_batch) /* means nothing while in the ring, so it needs no journal */
            r->batch = i + 1 < count ? *ring_slot(s, i + 1) : 0;
    }
    if (s->h->count > count) /* for the next read, guessing that it is as large */
        prefetch_block(ring_at(s, count), block_size(ring_at(s, 0)));
    refund(s, count, cost);
    if (s->h->claimed) {
        SET(s, s->h->claimed, 0);
        SET(s, s->h->claimed_bytes, 0);
    }
}

Status take(Segment *s, Call *call, void *take) {
    Header *h = s->h;
    Take *tk = take;
    const Want *want = &tk->want;
    Status status = wait_turn(s, call, want);
    if (status)
        return status;
    bool chosen = want->kind == TICKET_WATCHER, batch = want->flags & WANT_BATCH;
    Record *r = tk->record = !is_map(s) ? ring_at(s, chosen ? (u64)want->key : 0)
                             : chosen   ? index_find(s, h->complete_index, want->key)
                                        : index_first(s, h->complete_index);
    tk->count = batch ? MIN(want->slots, h->count) : 1;
    if (is_map(s) && (status = check_components(s, tk)))
        return status;
    tk->refused = tk->accept && !tk->accept(s, tk);
    if (tk->refused && batch)
        return ST_REFUSED;
    bool copied = tk->buffer && block_size(r) <= SMALL_RECORD && !r->parts;
    if (copied)
        tk->record = memcpy(tk->buffer, r, block_size(r));
    else if ((status = ticket_ensure(s)))
        return status;

    bool peek = want->flags & WANT_PEEK || tk->refused, removed = !peek;
    tk->peeked = r->holders >= ONE_PEEKER;
    if (!peek && is_map(s))
        removed = remove_components(s, r, tk->mask);
    else if (!peek)
        remove_front(s, tk->count, batch);

    tk->hold = copied ? NULL : ticket_new(s, batch ? TICKET_BATCH : peek ? TICKET_PEEK : TICKET_VIEW, OFFSET(s, r));
    if (copied && removed)
        record_drop(s, r, 1);
    else if (!copied && !removed)
        ADD(s, r->holders, peek ? ONE_PEEKER + 1 : 1);
    wait_leave(s, call);
    return ST_OK;
}
