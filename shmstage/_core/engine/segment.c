/* Formatting a new segment, and choosing the rules for an existing one. */
#include "engine.h"

void segment_open(Segment *s) {
    const Identity *identity = &s->h->identity;
    s->extension = identity->version == 1 ? NULL : (Extension *)(s->h + 1);
    u64 features = EXTENDED(s, features);
    s->drops_oldest = features & FEATURE_DROPS_OLDEST;
    s->storage = identity->key_components || features & FEATURE_WHOLE_KEYS ? &KEYED_STORAGE
                 : features & FEATURE_BROADCAST                            ? &BROADCAST_STORAGE
                                                                           : &RING_STORAGE;
}

/* Every call reads that cache line, so it is written only if it changes. */
void segment_mark(Segment *s, u64 marks) {
    if ((LOAD(s->h->marks) & marks) == marks)
        return;
    CRASH_POINT();
    atomic_fetch_or(&s->h->marks, marks);
    CRASH_POINT();
}

/* Nobody else can reach the file yet, so this needs no lock. */
Status segment_format(Segment *s, void *address, const Identity *identity) {
    u64 extent = s->detail = identity->heap_start + FIRST_HEAP + LINE;
    if (extent > s->range)
        return ST_NO_RANGE;
    if (!os_allocate(s, 0, extent))
        return ST_NO_SPACE;

    Header *h = s->h = address;
    h->identity = *identity;
    h->extent = extent;
    h->peak_since = os_now();
    s->journal = h->journals;
    Block *warm = AT(s, identity->heap_start);
    bins_insert(s, warm, FIRST_HEAP, 0);
    bins_insert(s, block_after(s, warm), s->range - identity->heap_start - FIRST_HEAP, BLOCK_COLD);
    journal_commit(s);
    return ticket_ensure(s);
}
