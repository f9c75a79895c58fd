/* The fast path's free list. A get on the fast path cannot free its record, nor a put allocate one, as the heap needs
 * the lock. So the get leaves it here, and a later put fills it again. */
#include "storage.h"

Record *free_list_take(Segment *s) {
    Extension *x = s->extension;
    Record *r = AT(s, *free_list_cell(s, x->oldest_spare));
    ADD(s, x->oldest_spare, 1);
    SUBTRACT(s, x->spares, 1);
    return r;
}

void free_list_create(Segment *s, u64 size) {
    u64 detail = s->detail; /* of the critical section's own work */
    void *block;
    if (heap_alloc(s, LINE + FREE_LIST_CELLS * sizeof(u64), false, &block) == ST_OK) {
        SET(s, s->extension->free_list, OFFSET(s, block));
        SET(s, s->extension->fast_path_size, size);
        journal_commit(s);
    }
    s->detail = detail;
}

void free_list_add(Segment *s) {
    Extension *x = s->extension;
    u64 detail = s->detail;
    void *block;
    if (heap_alloc(s, x->fast_path_size, false, &block) == ST_OK) {
        Record *r = block;
        if (r->size == x->fast_path_size) {
            SET(s, r->holders, ONE_HOLDER);
            SET_UNJOURNALLED(r->later_parts, 0);
            SET(s, *free_list_cell(s, x->oldest_spare + x->spares), OFFSET(s, r));
            ADD(s, x->spares, 1);
        } else {
            heap_free(s, r);
        }
        journal_commit(s);
    }
    s->detail = detail;
}

void free_list_empty(Segment *s) {
    MAY_COMMIT(s);
    for (; EXTENDED(s, spares); journal_commit(s))
        heap_free(s, free_list_take(s));
}

void free_list_remove(Segment *s) {
    if (!fast_path_size(s))
        return;
    free_list_empty(s);
    heap_free(s, AT(s, s->extension->free_list));
    SET(s, s->extension->free_list, 0);
    SET(s, s->extension->fast_path_size, 0);
    journal_commit(s);
}
