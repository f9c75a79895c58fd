/* Storage in order of arrival. An element's cell is its serial number modulo the size of the ring.
 * The ring always has a cell for each reserved or leased element too, so that publishing or returning it cannot fail.
 *
 * An element that comes back goes to the front, whatever its serial. If that is out of order, reads take the cells
 * concerned from a heap. So each costs a logarithm, however returns and reads alternate. */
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
    for (u64 serial = h->total_in - ring_cells_used(s); serial != h->total_in; serial++)
        SET_UNJOURNALLED(cells[serial & (size - 1)], *ring_cell_of_serial(s, serial));
    if (h->ring)
        heap_free(s, AT(s, h->ring));
    SET(s, h->ring, OFFSET(s, block));
    SET(s, h->ring_size, size);
    journal_commit(s);
    return ST_OK;
}

Status ring_foresee(Segment *s, const Arrival *arrival, Effect *effect) {
    *effect = (Effect){.completes = true};
    return ST_OK;
}

Status ring_make_room(Segment *s, const Arrival *arrival, Effect effect) {
    MAY_COMMIT(s);
    Header *h = s->h;
    if (arrival->is_reserved || ring_cells_needed(s) < h->ring_size)
        return ST_OK;
    return resize(s, MAX(2 * h->ring_size, SMALLEST_RING));
}

void ring_add(Segment *s, Record *r, Effect effect) {
    SET_UNJOURNALLED(*ring_cell(s, s->h->count), OFFSET(s, r)); /* the cell is past the end until `count` grows */
    SET_UNJOURNALLED(r->serial, s->extension ? s->h->total_in : 0);
    ledger_add(s, r, true);
}

static Record *first(const Segment *s) { return ring_at(s, 0); }

static Record *find(const Segment *s, i64 position) {
    return (u64)position < s->h->count ? ring_at(s, (u64)position) : NULL;
}

bool ring_remove(Segment *s, const Selection *selection) {
    u64 count = selection->count, cost = 0;
    for (u64 i = 0; i < count; i++) {
        Record *r = ring_at(s, i);
        cost += r->cost;
        if (selection->is_batch)
            SET_UNJOURNALLED(r->next_in_batch, i + 1 < count ? *ring_cell(s, i + 1) : 0);
    }
    if (s->h->count > count) /* for the next read, guessing that its record is as large as this one */
        prefetch_block(ring_at(s, count), block_size(selection->first));
    if (EXTENDED(s, disordered)) /* `ring_sort` has put these in front of the heap */
        SUBTRACT(s, s->extension->disordered, count);
    ledger_remove(s, count, cost);
    return true;
}

Status ring_make_room_again(Segment *s, const Selection *selection) {
    MAY_COMMIT(s);
    Header *h = s->h;
    u64 size = h->ring_size;
    while (size < ring_cells_needed(s) + selection->count)
        size *= 2;
    return size == h->ring_size ? ST_OK : resize(s, size);
}

/* How many of the first cells would need sorting together with an element of this serial. */
static u64 cells_to_sort_with(const Segment *s, u64 serial) {
    u64 low = s->extension->disordered, high = s->h->count;
    while (low < high) {
        u64 middle = low + (high - low) / 2;
        if (ring_at(s, middle)->serial < serial)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

bool ring_restore(Segment *s, const Selection *selection) {
    u64 cost = 0, last_serial = 0;
    const Record *r = selection->first;
    for (u64 left = selection->count; left; left--, r = AT(s, left ? r->next_in_batch : 0)) {
        SET_UNJOURNALLED(*ring_cell(s, -left), OFFSET(s, r)); /* the cell is before the start until `count` grows */
        cost += r->cost;
        last_serial = r->serial;
    }
    u64 others = s->extension ? cells_to_sort_with(s, last_serial) : 0;
    if (others > EXTENDED(s, disordered)) { /* the heap must be built anew, so let that serve for all later ones too */
        while (others < s->h->count && record_was_leased(ring_at(s, others)))
            others++;
        SET(s, s->extension->heaped, 0);
    }
    if (others)
        SET(s, s->extension->disordered, others + selection->count);
    ledger_restore(s, selection->count, cost);
    return true;
}

/* The heap grows towards the front of the ring. */
static u64 *heap_cell(const Segment *s, u64 position) { return ring_cell(s, s->extension->disordered - 1 - position); }

static bool is_older(const Segment *s, u64 position, u64 other) {
    return ((Record *)AT(s, *heap_cell(s, position)))->serial < ((Record *)AT(s, *heap_cell(s, other)))->serial;
}

static void swap_cells(Segment *s, u64 position, u64 other) {
    u64 record = *heap_cell(s, position);
    SET(s, *heap_cell(s, position), *heap_cell(s, other));
    SET(s, *heap_cell(s, other), record);
    journal_commit(s);
}

static void sift_up(Segment *s, u64 child) {
    for (; child && is_older(s, child, (child - 1) / 2); child = (child - 1) / 2)
        swap_cells(s, child, (child - 1) / 2);
}

static void sift_down(Segment *s, u64 end) {
    for (u64 parent = 0, child; (child = 2 * parent + 1) < end; parent = child) {
        child += child + 1 < end && is_older(s, child + 1, child);
        if (!is_older(s, child, parent))
            return;
        swap_cells(s, parent, child);
    }
}

/* Part of a heapsort, as that needs no memory and only swaps. If it is cut short, the next reader builds a new heap. */
void ring_sort(Segment *s, u64 wanted) {
    MAY_COMMIT(s);
    Extension *x = s->extension;
    u64 size = x->heaped;
    SET(s, x->heaped, 0);
    journal_commit(s);
    for (; size < x->disordered; size++)
        sift_up(s, size);
    for (; wanted && size > 1; wanted--) {
        swap_cells(s, 0, --size);
        sift_down(s, size);
    }
    if (size > 1)
        SET(s, x->heaped, size);
    else
        SET(s, x->disordered, 0);
    journal_commit(s);
}

/* The first claimed element moves into the cell that falls free, and the claim's reader sorts them again. */
void ring_drop_first_unclaimed(Segment *s) {
    Header *h = s->h;
    Extension *x = s->extension;
    Record *r = ring_at(s, h->claimed);
    if (h->claimed) {
        SET(s, *ring_cell(s, h->claimed), *ring_cell(s, 0));
        SET(s, x->disordered, h->claimed);
        SET(s, x->heaped, 0);
    } else if (x->disordered) {
        SUBTRACT(s, x->disordered, 1);
    }
    SUBTRACT(s, h->count, 1);
    SUBTRACT(s, h->nbytes, r->cost);
    ADD(s, x->dropped, 1);
    record_drop(s, r, ONE_HOLDER);
}

void ring_drop_all(Segment *s) {
    MAY_COMMIT(s);
    if (EXTENDED(s, disordered)) {
        SET(s, s->extension->disordered, 0);
        SET(s, s->extension->heaped, 0);
    }
    for (Header *h = s->h; h->count; journal_commit(s)) {
        Record *r = first(s);
        SUBTRACT(s, h->count, 1);
        SUBTRACT(s, h->nbytes, r->cost);
        record_drop(s, r, ONE_HOLDER);
    }
}

void ring_shrink(Segment *s) {
    MAY_COMMIT(s);
    Header *h = s->h;
    u64 size = h->ring_size;
    while (size > 16 * SMALLEST_RING && ring_cells_needed(s) < size / 8)
        size /= 2;
    if (size < h->ring_size)
        resize(s, size); /* if that fails, the old ring serves on */
}

const Storage RING_STORAGE = {.foresee = ring_foresee,
                              .make_room = ring_make_room,
                              .add = ring_add,
                              .first = first,
                              .find = find,
                              .remove = ring_remove,
                              .make_room_again = ring_make_room_again,
                              .restore = ring_restore,
                              .drop_all = ring_drop_all,
                              .shrink = ring_shrink};
