/* The ring of records. An element's slot is its serial number modulo a power of two. A new ring is
 * filled before anything refers to it, so swapping it in is a transaction of fixed size. */
#include "engine.h"

enum { SMALLEST_RING = 256 };

static Status resize(Segment *s, u64 size) {
    Header *h = s->h;
    void *block;
    Status status = heap_alloc(s, LINE + size * sizeof(u64), false, &block);
    if (status)
        return status;
    u64 *slots = (u64 *)((char *)block + LINE);
    for (u64 i = 0; i < h->count; i++)
        slots[(h->total_in - h->count + i) & (size - 1)] = *ring_slot(s, i);
    if (h->ring)
        heap_free(s, AT(s, h->ring));
    SET(s, h->ring, OFFSET(s, block));
    SET(s, h->ring_size, size);
    journal_commit(s);
    return ST_OK;
}

/* Room for one more, beyond every reservation, so that no commit can fail. */
Status ring_ensure(Segment *s) {
    Header *h = s->h;
    return h->count + h->reserved < h->ring_size ? ST_OK : resize(s, MAX(2 * h->ring_size, SMALLEST_RING));
}

void ring_shrink(Segment *s) {
    Header *h = s->h;
    u64 size = h->ring_size;
    while (size > 16 * SMALLEST_RING && h->count + h->reserved < size / 8)
        size /= 2;
    if (size < h->ring_size)
        resize(s, size);
}
