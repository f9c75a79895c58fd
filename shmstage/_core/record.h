/* Finding the mask, fields and payloads inside a record. */
#pragma once

static inline u64 mask_words(const Segment *s) { return (s->h->identity.key_components + 63) / 64; }
static inline bool is_map(const Segment *s) { return s->h->identity.key_components != 0; }
static inline bool mask_has(const u64 *mask, u64 index) { return mask[index / 64] >> index % 64 & 1; }

/* The components of a key that have arrived and have not been taken. */
static inline u64 *record_mask(const Record *r) { return (u64 *)(r + 1); }

static inline u64 field_size(u64 rank, u64 text_length) { return sizeof(Field) + 8 * rank + round_up(text_length, 8); }
static inline Field *field_first(const Segment *s, const Record *r) {
    return (Field *)(record_mask(r) + mask_words(s));
}
static inline Field *field_next(const Field *f) {
    return (Field *)((const char *)f + field_size(f->rank, f->text_length));
}
static inline char *field_text(const Field *f) { return (char *)(f->dims + f->rank); }
static inline char *field_payload(const Record *r, const Field *f) { return (char *)r + f->offset; }

/* TensorFlow charges a string 24 bytes and its length; the payload already has 8 of the 24. */
enum { STRING_SURCHARGE = 16 };
static inline u64 field_cost(const Field *f) {
    u64 items = f->variable;
    for (unsigned axis = 0; items && axis < f->rank; axis++)
        items *= (u64)f->dims[axis];
    return f->nbytes + STRING_SURCHARGE * items;
}

static inline Record *part_after(const Segment *s, const Record *head, const Record *part) {
    return follow(s, part == head ? head->parts : part->holders);
}
#define FOR_PARTS(s, part, head) for (Record *part = head; part; part = part_after(s, head, part))
/* Steps the caller's `Field *f` through a record. */
#define FOR_FIELDS(s, f, r)                                                                                            \
    for (uint32_t left_ = (f = field_first(s, r), (r)->fields); left_; left_--, f = field_next(f))
