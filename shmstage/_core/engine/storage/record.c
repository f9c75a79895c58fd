/* What every storage does alike: counting records in and out, and freeing one when its last holder lets go. */
#include "storage.h"

#include <string.h>

_Static_assert(offsetof(Record, next_part) == offsetof(Block, next), "a key's later parts can join the garbage as is");

void record_drop(Segment *s, Record *r, Holders holders) {
    if (r->holders > holders) {
        SUBTRACT(s, r->holders, holders);
        return;
    }
    if (r->later_parts) {
        Record *last = r;
        FOR_PARTS(s, part, r)
            last = part;
        heap_free_later(s, AT(s, r->later_parts), (Block *)last);
    }
    heap_free(s, r);
}

/* The journal deals in whole words, and the flags share theirs with the count of fields. */
void record_set_flags(Segment *s, Record *r, uint32_t flags) {
    u64 word;
    memcpy(&word, (uint32_t[]){r->fields, flags}, sizeof word);
    SET(s, r->fields, word);
}

void ledger_add(Segment *s, const Record *r, bool completes) {
    Header *h = s->h;
    ADD(s, h->nbytes, r->cost);
    ADD(s, h->bytes_in, r->cost);
    if (completes) {
        ADD(s, h->count, 1);
        ADD(s, h->total_in, 1);
    }
}

void ledger_remove(Segment *s, u64 count, u64 cost) {
    Header *h = s->h;
    SUBTRACT(s, h->count, count);
    ADD(s, h->total_out, count);
    SUBTRACT(s, h->nbytes, cost);
    ADD(s, h->bytes_out, cost);
}

void ledger_restore(Segment *s, u64 count, u64 cost) {
    Header *h = s->h;
    ADD(s, h->count, count);
    SUBTRACT(s, h->total_out, MIN(count, h->total_out)); /* in format 1 a clear may have dropped the rest of a key */
    ADD(s, h->nbytes, cost);
    SUBTRACT(s, h->bytes_out, cost);
}
