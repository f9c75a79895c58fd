/* Storage by key. A key is in one of two indexes: that of the incomplete keys while its components arrive in parts,
 * and then that of the complete ones. Its mask says which components it has.
 *
 * A leased key keeps its entry, so that returning it needs no room and nobody can put it meanwhile. Its record is
 * marked as hidden, and is held by the lease alone. */
#include "storage.h"

#include <string.h>

#define LARGEST_COMPACTION (16 * MIB) /* it is copied under the lock */

Record *keyed_entry(const Segment *s, i64 key) { return index_find(s, s->h->complete_index, key); }

static Status foresee(Segment *s, const Arrival *arrival, Effect *effect) {
    const Header *h = s->h;
    s->detail = (u64)arrival->key;
    Record *whole = keyed_entry(s, arrival->key), *earlier = index_find(s, h->incomplete_index, arrival->key);
    if (arrival->replaces) {
        *effect = (Effect){
            .completes = true, .replaced = whole ? whole : earlier, .frees_room = whole && !record_is_hidden(whole)};
        return ST_OK;
    }
    if (whole)
        return ST_DUPLICATE;
    u64 components = 0;
    for (u64 i = 0; i < mask_words(s); i++) {
        u64 present = earlier ? record_mask(earlier)[i] : 0;
        if (present & arrival->mask[i])
            return ST_DUPLICATE;
        components += (u64)__builtin_popcountll(present | arrival->mask[i]);
    }
    if (earlier && h->identity.memory_limit && earlier->cost + arrival->cost > h->identity.memory_limit) {
        s->detail = earlier->cost + arrival->cost;
        return ST_TOO_LARGE;
    }
    *effect = (Effect){earlier, .completes = components == h->identity.key_components};
    return ST_OK;
}

/* A reservation holds no room in an index, since other keys may fill its node meanwhile. */
static Status make_room(Segment *s, const Arrival *arrival, Effect effect) {
    return index_make_room(s, effect.completes ? &s->h->complete_index : &s->h->incomplete_index, arrival->key);
}

static void join_parts(Segment *s, Record *first, Record *later) {
    SET(s, later->next_part, first->later_parts);
    SET(s, first->later_parts, OFFSET(s, later));
    ADD(s, first->cost, later->cost);
    for (u64 i = 0; i < mask_words(s); i++)
        SET(s, record_mask(first)[i], record_mask(first)[i] | record_mask(later)[i]);
}

/* Takes a record that has left its index out of the ledger. */
static void forget(Segment *s, u64 *count, Record *r) {
    bool is_leased = record_is_hidden(r);
    record_set_flags(s, r, (r->flags | RECORD_DISCARDED) & ~RECORD_HIDDEN);
    if (is_leased)
        return;
    SUBTRACT(s, *count, 1);
    SUBTRACT(s, s->h->nbytes, r->cost);
    record_drop(s, r, ONE_HOLDER);
}

static void add(Segment *s, Record *r, Effect effect) {
    Header *h = s->h;
    ledger_add(s, r, effect.completes);
    if (effect.replaced && effect.replaced == keyed_entry(s, r->key)) {
        index_replace(s, h->complete_index, r->key, r);
        forget(s, &h->count, effect.replaced);
        return;
    }
    if (effect.replaced)
        keyed_drop(s, r->key);
    if (effect.earlier)
        join_parts(s, effect.earlier, r);
    if (effect.completes && effect.earlier) {
        index_remove(s, &h->incomplete_index, r->key);
        SUBTRACT(s, h->incomplete, 1);
        index_insert(s, h->complete_index, r->key, effect.earlier);
    } else if (effect.completes) {
        index_insert(s, h->complete_index, r->key, r);
    } else if (!effect.earlier) {
        index_insert(s, h->incomplete_index, r->key, r);
        ADD(s, h->incomplete, 1);
    }
}

static bool is_shown(void *record, void *unused) { return !record_is_hidden(record); }

static Record *first(const Segment *s) { return index_search(s, s->h->complete_index, is_shown, NULL); }

static Record *find(const Segment *s, i64 key) {
    Record *r = keyed_entry(s, key);
    return r && !record_is_hidden(r) ? r : NULL;
}

static u64 cost_of(const Segment *s, Record *r, const u64 *mask) {
    u64 cost = 0;
    Field *f;
    FOR_PARTS(s, part, r)
        FOR_FIELDS(s, f, part)
            cost += mask_includes(s, mask, f->index) ? field_cost(f) : 0;
    return cost;
}

static bool remove_components(Segment *s, const Selection *selection) {
    Record *r = selection->first;
    const u64 *mask = selection->mask;
    if (memcmp(record_mask(r), mask, mask_words(s) * sizeof(u64)) == 0) {
        if (selection->is_leased)
            record_set_flags(s, r, r->flags | RECORD_HIDDEN);
        else
            index_remove(s, &s->h->complete_index, r->key);
        ledger_remove(s, 1, r->cost);
        return true;
    }
    u64 cost = cost_of(s, r, mask);
    for (u64 i = 0; i < mask_words(s); i++)
        SET(s, record_mask(r)[i], record_mask(r)[i] & ~mask[i]);
    SUBTRACT(s, r->cost, cost);
    ledger_remove(s, 0, cost);
    return false;
}

static Status make_room_again(Segment *s, const Selection *selection) {
    const Record *r = selection->first, *found = keyed_entry(s, r->key);
    if (found == r)
        return ST_OK;
    if (found || index_find(s, s->h->incomplete_index, r->key))
        return ST_DUPLICATE;
    return index_make_room(s, &s->h->complete_index, r->key);
}

static bool restore_components(Segment *s, const Selection *selection) {
    Record *r = selection->first;
    bool is_gone = find(s, r->key) != r;
    u64 cost = cost_of(s, r, selection->mask);
    for (u64 i = 0; i < mask_words(s); i++)
        SET(s, record_mask(r)[i], selection->mask[i] | (is_gone ? 0 : record_mask(r)[i]));
    SET(s, r->cost, cost + (is_gone ? 0 : r->cost));
    if (is_gone)
        index_insert(s, s->h->complete_index, r->key, r);
    ledger_restore(s, is_gone, cost);
    return is_gone;
}

bool keyed_settle(Segment *s, Record *r, bool is_acked) {
    if (!record_is_hidden(r)) /* it has been discarded or replaced */
        return false;
    record_set_flags(s, r, r->flags & ~RECORD_HIDDEN);
    if (is_acked)
        index_remove(s, &s->h->complete_index, r->key);
    else
        ledger_restore(s, 1, r->cost);
    return !is_acked;
}

/* `head` is how many bytes come before the first payload. */
static void copy_what_is_left(const Segment *s, Record *to, Record *from, u64 head) {
    memcpy(&to->next_in_batch, &from->next_in_batch, OFFSET(s, field_first(s, from)) - OFFSET(s, &from->next_in_batch));
    to->later_parts = to->fields = 0;
    Field *f, *copy = field_first(s, to);
    u64 offset = head;
    FOR_PARTS(s, part, from)
        FOR_FIELDS(s, f, part) {
            if (!mask_has(record_mask(from), f->index))
                continue;
            memcpy(copy, f, field_size(f->rank, f->text_length));
            copy->offset = payload_start(offset, f->nbytes);
            copy_payload(field_payload(to, copy), field_payload(part, f), f->nbytes);
            offset = copy->offset + f->nbytes;
            copy = field_next(copy);
            to->fields++;
        }
}

void keyed_compact(Segment *s, i64 key) {
    MAY_COMMIT(s);
    Record *r = find(s, key);
    if (!r || r->holders > 2 * ONE_HOLDER) /* another reader may yet have to put its components back */
        return;
    u64 blocks = 0, head = sizeof(Record) + mask_words(s) * sizeof(u64), payloads = 0;
    Field *f;
    FOR_PARTS(s, part, r) {
        blocks += block_size(part);
        FOR_FIELDS(s, f, part)
            if (mask_has(record_mask(r), f->index)) {
                head += field_size(f->rank, f->text_length);
                payloads = payload_start(payloads, f->nbytes) + f->nbytes;
            }
    }
    head = round_up(head, LINE);
    payloads = round_up(payloads, LINE);
    void *block;
    if (head + payloads > MIN(blocks / 2, LARGEST_COMPACTION) || heap_alloc(s, head + payloads, false, &block))
        return; /* the old record serves on */
    Record *compact = block;
    SET(s, compact->holders, ONE_HOLDER);
    SET(s, compact->cost, r->cost);
    copy_what_is_left(s, compact, r, head);
    index_replace(s, s->h->complete_index, key, compact);
    record_drop(s, r, ONE_HOLDER);
}

static bool drop_from(Segment *s, u64 *root, u64 *count, Record *r) {
    if (!r)
        return false;
    index_remove(s, root, r->key);
    forget(s, count, r);
    return true;
}

bool keyed_drop(Segment *s, i64 key) {
    Header *h = s->h;
    return drop_from(s, &h->complete_index, &h->count, keyed_entry(s, key)) ||
           drop_from(s, &h->incomplete_index, &h->incomplete, index_find(s, h->incomplete_index, key));
}

static void drop_index(Segment *s, u64 *root, u64 *count) {
    for (; *count; journal_commit(s))
        drop_from(s, root, count, index_search(s, *root, is_shown, NULL));
}

static void drop_all(Segment *s) {
    MAY_COMMIT(s);
    drop_index(s, &s->h->complete_index, &s->h->count);
    drop_index(s, &s->h->incomplete_index, &s->h->incomplete);
}

/* An index frees each node as it empties. */
static void shrink(Segment *s) {}

const Storage KEYED_STORAGE = {.has_keys = true,
                               .foresee = foresee,
                               .make_room = make_room,
                               .add = add,
                               .first = first,
                               .find = find,
                               .remove = remove_components,
                               .make_room_again = make_room_again,
                               .restore = restore_components,
                               .drop_all = drop_all,
                               .shrink = shrink};
