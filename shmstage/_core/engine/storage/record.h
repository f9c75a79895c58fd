/* Finding the mask, fields and payloads inside a record. A record that a ticket holds may be read without the lock. */
#pragma once

#define SMALL_RECORD (16 * KIB) /* copying one under the lock costs less than a second critical section */

/* 0 where keys have no masks, so that a loop over a mask does nothing there. */
static inline u64 mask_words(const Segment *s) { return (s->h->identity.key_components + 63) / 64; }
static inline bool mask_has(const u64 *mask, u64 index) { return mask[index / 64] >> index % 64 & 1; }
/* Whether a mask of this segment includes a component. Where there are no masks, every one is included. */
static inline bool mask_includes(const Segment *s, const u64 *mask, u64 index) {
    return !mask_words(s) || mask_has(mask, index);
}

/* The components of a key that have arrived and have not been taken. */
static inline u64 *record_mask(const Record *r) { return (u64 *)(r + 1); }
static inline bool record_was_leased(const Record *r) { return r->flags >= RECORD_LEASED_ONCE; }
static inline bool record_is_hidden(const Record *r) { return r->flags & RECORD_HIDDEN; }
static inline bool record_is_being_peeked(const Record *r) { return r->holders >= ONE_PEEKER; }

static inline u64 field_size(u64 rank, u64 text_length) { return sizeof(Field) + 8 * rank + round_up(text_length, 8); }
static inline Field *field_first(const Segment *s, const Record *r) {
    return (Field *)(record_mask(r) + mask_words(s));
}
static inline Field *field_next(const Field *f) {
    return (Field *)((const char *)f + field_size(f->rank, f->text_length));
}
/* Where a payload goes if the last one ends at `end`. Those that are shorter than a cache line share lines. */
static inline u64 payload_start(u64 end, u64 nbytes) {
    return round_up(end, nbytes >= LINE ? LINE : nbytes > 8 ? 16 : 8);
}
static inline char *field_text(const Field *f) { return (char *)(f->dims + f->rank); }
static inline char *field_payload(const Record *r, const Field *f) { return (char *)r + f->offset; }

/* TensorFlow charges a string 24 bytes and its length. Our payload already has 8 of those 24. */
enum { STRING_SURCHARGE = 16 };
static inline u64 field_cost(const Field *f) {
    u64 strings = f->variable;
    for (unsigned axis = 0; strings && axis < f->rank; axis++)
        strings *= (u64)f->dims[axis];
    return f->nbytes + STRING_SURCHARGE * strings;
}

static inline Record *part_after(const Segment *s, const Record *first, const Record *part) {
    return follow(s, part == first ? first->later_parts : part->next_part);
}
#define FOR_PARTS(s, part, first) for (Record *part = first; part; part = part_after(s, first, part))
/* Steps the caller's `Field *f` through a record. */
#define FOR_FIELDS(s, f, r)                                                                                            \
    for (uint32_t left_ = (f = field_first(s, r), (r)->fields); left_; left_--, f = field_next(f))
