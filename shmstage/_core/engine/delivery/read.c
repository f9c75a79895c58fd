/* Reading. Each way to read is made of three steps: select records, remove them from the storage, and hold them for the
 * reader. Removing and holding share one transaction, so a record is always either staged or held. */
#include "delivery.h"

#include <string.h>

static bool has_components(const Segment *s, const Selection *selection) {
    for (u64 i = 0; i < mask_words(s); i++)
        if (selection->mask[i] & ~record_mask(selection->first)[i])
            return false;
    return true;
}

/* May commit. A batch with a max_wait asks for one element, then for all of them until it is due, then for one again.
 */
static __attribute__((noinline)) Status ask_until_due(Segment *s, Call *call, const Read *read) {
    Want one = read->want;
    one.elements = 1;
    Status status = wait_queue_ask(s, call, &one);
    if (status == ST_WAIT)
        call->due = 0;
    if (status)
        return status;
    u64 now = os_now();
    call->due = call->due ? call->due : now + read->max_wait;
    status = now < call->due ? wait_queue_ask(s, call, &read->want) : ST_OK;
    return status == ST_LOST ? ST_OK : status;
}

/* An element that has come back is leased alone, so that it cannot fail the others of its batch again. */
static u64 leasable_together(const Segment *s, u64 most) {
    u64 count = 0;
    while (count < most && !record_was_leased(ring_at(s, count)))
        count++;
    return MAX(count, 1);
}

/* May commit. Waits for the call's turn, and chooses its records. */
static inline __attribute__((always_inline)) Status select_records(Segment *s, Call *call, Read *read) {
    const Want *want = &read->want;
    Selection *selection = &read->selection;
    Status status = want->flags & WANT_ANY ? ask_until_due(s, call, read) : wait_queue_ask(s, call, want);
    if (status)
        return status;
    if (EXTENDED(s, disordered)) {
        claim_release(s);
        journal_commit(s);
        ring_sort(s, want->kind == TICKET_WATCHER ? (u64)want->key_or_position + 1 : want->elements);
    }
    selection->first = want->kind == TICKET_WATCHER ? s->storage->find(s, want->key_or_position) : s->storage->first(s);
    selection->count = MIN(want->elements, s->h->count);
    selection->is_batch = want->flags & WANT_BATCH;
    if (want->flags & WANT_LEASE)
        selection->count = leasable_together(s, selection->count);
    if (!has_components(s, selection)) {
        s->detail = (u64)selection->first->key;
        return ST_TAKEN;
    }
    read->refused = !read->accept(s, read);
    return ST_OK;
}

/* May commit. Afterwards hold_records cannot fail. */
static inline Status prepare_to_hold(Segment *s, Read *read) {
    Record *r = read->record = read->selection.first;
    if (!read->buffer || block_size(r) > SMALL_RECORD || r->later_parts)
        return ticket_ensure(s);
    read->record = memcpy(read->buffer, r, block_size(r));
    return ST_OK;
}

static inline void remove_records(Segment *s, Read *read) {
    claim_release(s);
    u64 size = block_size(read->record);
    bool suits_fast_path =
        read->is_lease ? !read->selection.is_batch && size <= SMALL_RECORD : read->record == read->buffer;
    fast_path_note_take(s, suits_fast_path ? size : 0);
    read->clears = EXTENDED(s, clears);
    read->selection.is_leased = read->is_lease;
    read->removed = s->storage->remove(s, &read->selection);
}

/* A record that was removed passes from the container to the ticket. One that stays gets a further holder. */
static inline void hold_records(Segment *s, Call *call, Read *read, TicketKind kind) {
    Record *r = read->selection.first;
    bool is_copied = read->record != r;
    read->is_shared = kind == TICKET_PEEK || kind == TICKET_LEASE || record_is_being_peeked(r);
    read->hold = is_copied ? NULL : ticket_new(s, kind, OFFSET(s, r));
    if (is_copied && read->removed)
        record_drop(s, r, ONE_HOLDER);
    else if (!is_copied && !read->removed)
        ADD(s, r->holders, ticket_holders(read->hold));
    if (kind == TICKET_LEASE)
        read->attempt = lease_begin(s, read->hold, &read->selection);
    wait_queue_leave(s, call);
}

Status read_peek(Segment *s, Call *call, void *read) {
    Status status;
    if ((status = select_records(s, call, read)) || (status = prepare_to_hold(s, read)))
        return status;
    hold_records(s, call, read, TICKET_PEEK);
    return ST_OK;
}

Status read_take(Segment *s, Call *call, void *argument) {
    Read *read = argument;
    Status status;
    if ((status = select_records(s, call, read)) || (status = prepare_to_hold(s, read)))
        return status;
    if (!read->refused)
        remove_records(s, read);
    hold_records(s, call, read, read->refused ? TICKET_PEEK : read->is_lease ? TICKET_LEASE : TICKET_VIEW);
    return ST_OK;
}

Status read_batch(Segment *s, Call *call, void *argument) {
    Read *read = argument;
    Status status = select_records(s, call, read);
    if (status || read->refused)
        return status ? status : ST_REFUSED;
    if ((status = prepare_to_hold(s, read)))
        return status;
    remove_records(s, read);
    hold_records(s, call, read, read->is_lease ? TICKET_LEASE : TICKET_BATCH);
    return ST_OK;
}

Status read_next(Segment *s, Call *call, void *argument) {
    Read *read = argument;
    read->want = subscription_want(s, read->subscription);
    Status status = read_peek(s, call, read);
    if (call->entry && !call->entry->subscription)
        SET(s, call->entry->subscription, OFFSET(s, read->subscription));
    if (status == ST_END || status == ST_LOST) { /* no later element will show what a clear has dropped */
        read->skipped = read->want.key_or_position - read->subscription->serial;
        SET(s, read->subscription->serial, read->want.key_or_position);
    }
    if (status || read->refused)
        return status;
    read->clears = s->extension->clears;
    read->skipped = read->selection.first->serial - read->subscription->serial;
    subscription_advance(s, read->subscription, read->selection.first);
    return ST_OK;
}

/* May commit. A small record was freed once it had been copied, so it needs a block again. */
static Status copy_back(Segment *s, Selection *selection) {
    const Record *copy = selection->first;
    void *block;
    Status status = heap_alloc(s, block_size(copy), false, &block);
    if (status)
        return status;
    Record *r = selection->first = block;
    SET(s, r->holders, ONE_HOLDER);
    SET(s, r->cost, copy->cost);
    memcpy((char *)r + sizeof(Block), (const char *)copy + sizeof(Block), block_size(copy) - sizeof(Block));
    return ST_OK;
}

/* May commit. It fails if another thread has read on from there. */
static Status undo_next(Segment *s, Read *read) {
    Ticket *t = read->subscription;
    u64 serial = read->record->serial, oldest = s->h->total_in - s->h->count;
    Selection selection = {read->record, .count = 1};
    if (t->serial != serial + 1)
        return ST_DUPLICATE;
    if (subscription_is_ordinary(t) && serial >= oldest) {
        ADD(s, ring_at(s, serial - oldest)->unread_by, 1);
    } else if (subscription_is_ordinary(t)) {
        bool is_in_history = serial >= s->h->total_in - s->extension->history, is_held = read->hold || is_in_history;
        if (is_in_history)
            selection.first = AT(s, *ring_cell_of_serial(s, serial));
        Status status = s->storage->make_room_again(s, &selection);
        if (status || (!is_held && (status = copy_back(s, &selection))))
            return status;
        ADD(s, selection.first->holders, is_held ? ONE_HOLDER : 0);
        SET(s, selection.first->unread_by, 1);
        s->storage->restore(s, &selection);
    }
    SET(s, t->serial, serial - read->skipped);
    s->wakes_watchers = true;
    return ST_OK;
}

/* It ignores the limits, since writers may have filled the room meanwhile. */
Status read_undo(Segment *s, Call *call, void *argument) {
    Read *read = argument;
    Selection *selection = &read->selection;
    if (read->clears != EXTENDED(s, clears)) /* which would have dropped them */
        return ST_OK;
    if (s->storage->is_broadcast)
        return undo_next(s, read);
    if (read->record->flags & RECORD_DISCARDED)
        return ST_OK;
    if (key_is_discarded(s, read->record->key)) {
        discard_spend(s, read->record->key);
        return ST_OK;
    }
    selection->first = read->record;
    Status status = s->storage->make_room_again(s, selection);
    if (status || (!read->hold && (status = copy_back(s, selection))))
        return status;
    claim_release(s);
    if (s->storage->restore(s, selection) && read->hold)
        ticket_hand_back(s, read->hold, selection->is_batch);
    s->wakes_watchers = true;
    return ST_OK;
}
