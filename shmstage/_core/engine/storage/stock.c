/* The lane's stock. A get in the lane cannot free its record, nor a put allocate one, as the heap needs the lock. So
 * the get leaves it here, and a later put fills it again. */
#include "storage.h"

Record *stock_take(Segment *s) {
    Extension *x = s->extension;
    Record *r = AT(s, *stock_cell(s, x->oldest_spare));
    ADD(s, x->oldest_spare, 1);
    SUBTRACT(s, x->spares, 1);
    return r;
}

void stock_create(Segment *s, u64 size) {
    u64 detail = s->detail; /* of the visit's own work */
    void *block;
    if (heap_alloc(s, LINE + STOCK_CELLS * sizeof(u64), false, &block) == ST_OK) {
        SET(s, s->extension->stock, OFFSET(s, block));
        SET(s, s->extension->lane_size, size);
        journal_commit(s);
    }
    s->detail = detail;
}

void stock_add(Segment *s) {
    Extension *x = s->extension;
    u64 detail = s->detail;
    void *block;
    if (heap_alloc(s, x->lane_size, false, &block) == ST_OK) {
        Record *r = block;
        if (r->size == x->lane_size) {
            SET(s, r->holders, ONE_HOLDER);
            SET_UNJOURNALLED(r->later_parts, 0);
            SET(s, *stock_cell(s, x->oldest_spare + x->spares), OFFSET(s, r));
            ADD(s, x->spares, 1);
        } else {
            heap_free(s, r);
        }
        journal_commit(s);
    }
    s->detail = detail;
}

void stock_empty(Segment *s) {
    MAY_COMMIT(s);
    for (; EXTENDED(s, spares); journal_commit(s))
        heap_free(s, stock_take(s));
}

void stock_remove(Segment *s) {
    if (!lane_size(s))
        return;
    stock_empty(s);
    heap_free(s, AT(s, s->extension->stock));
    SET(s, s->extension->stock, 0);
    SET(s, s->extension->lane_size, 0);
    journal_commit(s);
}
