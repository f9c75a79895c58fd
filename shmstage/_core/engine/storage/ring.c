/* Storage in order of arrival. An element's cell is its serial number modulo the size of the ring.
 * The ring always has a cell for each reservation too, so that publishing one cannot fail. */
#include "storage.h"

enum { SMALLEST_RING = 256 };

/* The new ring is filled before anything refers to it, so swapping it in is a transaction of fixed size. */
static Status resize(Segment *s, u64 size) {
    Header *h = s->h;
    void *block;
    Status status = heap_alloc(s, LINE + size * sizeof(u64), false, &block);
    if (status)
        return status;
    u64 *cells = (u64 *)((char *)block + LINE);
    for (u64 i = 0; i < h->count; i++)
        SET_UNJOURNALLED(cells[(h->total_in - h->count + i) & (size - 1)], *ring_cell(s, i));
    if (h->ring)
        heap_free(s, AT(s, h->ring));
    SET(s, h->ring, OFFSET(s, block));
    SET(s, h->ring_size, size);
    journal_commit(s);
    return ST_OK;
}

static Status foresee(Segment *s, const Arrival *arrival, Effect *effect) {
    *effect = (Effect){.completes = true};
    return ST_OK;
}

static Status make_room(Segment *s, const Arrival *arrival, Effect effect) {
    MAY_COMMIT(s);
    Header *h = s->h;
    if (arrival->is_reserved || h->count + h->reserved < h->ring_size)
        return ST_OK;
    return resize(s, MAX(2 * h->ring_size, SMALLEST_RING));
}

static void add(Segment *s, Record *r, Effect effect) {
    SET_UNJOURNALLED(*ring_cell(s, s->h->count), OFFSET(s, r)); /* the cell is past the end until `count` grows */
    ledger_add(s, r, true);
}

static Record *first(const Segment *s) { return ring_at(s, 0); }

static Record *find(const Segment *s, i64 position) {
    return (u64)position < s->h->count ? ring_at(s, (u64)position) : NULL;
}

static bool remove_oldest(Segment *s, const Selection *selection) {
    u64 count = selection->count, cost = 0;
    for (u64 i = 0; i < count; i++) {
        Record *r = ring_at(s, i);
        cost += r->cost;
        if (selection->is_batch)
            SET_UNJOURNALLED(r->next_in_batch, i + 1 < count ? *ring_cell(s, i + 1) : 0);
    }
    if (s->h->count > count) /* for the next read, guessing that its record is as large as this one */
        prefetch_block(ring_at(s, count), block_size(selection->first));
    ledger_remove(s, count, cost);
    return true;
}

static Status make_room_again(Segment *s, const Selection *selection) {
    MAY_COMMIT(s);
    Header *h = s->h;
    u64 size = h->ring_size;
    while (size < h->count + h->reserved + selection->count)
        size *= 2;
    return size == h->ring_size ? ST_OK : resize(s, size);
}

static bool restore_oldest(Segment *s, const Selection *selection) {
    u64 cost = 0;
    const Record *r = selection->first;
    for (u64 left = selection->count; left; left--, r = AT(s, left ? r->next_in_batch : 0)) {
        SET_UNJOURNALLED(*ring_cell(s, -left), OFFSET(s, r)); /* the cell is before the start until `count` grows */
        cost += r->cost;
    }
    ledger_restore(s, selection->count, cost);
    return true;
}

static void drop_all(Segment *s) {
    MAY_COMMIT(s);
    for (Header *h = s->h; h->count; journal_commit(s)) {
        Record *r = first(s);
        SUBTRACT(s, h->count, 1);
        SUBTRACT(s, h->nbytes, r->cost);
        record_drop(s, r, ONE_HOLDER);
    }
}

static void shrink(Segment *s) {
    MAY_COMMIT(s);
    Header *h = s->h;
    u64 size = h->ring_size;
    while (size > 16 * SMALLEST_RING && h->count + h->reserved < size / 8)
        size /= 2;
    if (size < h->ring_size)
        resize(s, size); /* if that fails, the old ring serves on */
}

const Storage RING_STORAGE = {.foresee = foresee,
                              .make_room = make_room,
                              .add = add,
                              .first = first,
                              .find = find,
                              .remove = remove_oldest,
                              .make_room_again = make_room_again,
                              .restore = restore_oldest,
                              .drop_all = drop_all,
                              .shrink = shrink};
