/* The integrity checker. It trusts no offset: it lists the blocks by walking the heap, and then
 * every reference must name a listed block, and every block must be accounted for exactly once.
 * It is C because it runs under the lock, where no Python may run, whenever a handle attaches. */
#include "engine.h"

#include <string.h>

#define REQUIRE(condition, problem)                                                                                    \
    do {                                                                                                               \
        if (!(condition))                                                                                              \
            return problem;                                                                                            \
    } while (0)
#define TRY(check)                                                                                                     \
    do {                                                                                                               \
        const char *problem_ = (check);                                                                                \
        REQUIRE(!problem_, problem_);                                                                                  \
    } while (0)

enum { DEPTH_LIMIT = 24 };
typedef enum {
    UNSEEN,
    FOUND,  /* by the one reference that it may have */
    RECORD, /* which may have several */
} Use;
typedef struct {
    u64 offset;
    Holders holders; /* those that have been found */
    Use use;
} Entry;
typedef struct {
    const Segment *s;
    u64 file_size;
    Entry *entries;
    u64 count, staged_bytes;
    u64 hidden; /* entries of leased keys, less the leases that have been found for them */
} Audit;

static bool is_block(const Segment *s, u64 offset, u64 file_size) {
    return offset % LINE == 0 && offset >= s->h->identity.heap_start && offset <= file_size - LINE;
}

static bool is_zero(const void *start, u64 size) {
    static const Extension zeros;
    return memcmp(start, &zeros, size) == 0;
}

static bool is_ticket(const Segment *s, u64 offset) { return slab_of(s, offset, s->h->slab_count) < s->h->slab_count; }

static const char *check_fast_path(const Segment *s, u64 file_size) {
    const Extension *x = s->extension;
    u64 acked = x->sides[SIDE_GET].acked;
    REQUIRE(!acked || (x->fast_path_size && is_ticket(s, acked) && acked <= file_size - sizeof(Ticket) &&
                       ((Ticket *)AT(s, acked))->kind == TICKET_LEASE),
            "fast path: what it has acknowledged is no lease");
    REQUIRE(x->fast_path_size
                ? s->storage == &RING_STORAGE && s->h->ring && x->free_list && x->spares <= FREE_LIST_CELLS &&
                      x->fast_path_size <= SMALL_RECORD && x->fast_path_size % LINE == 0
                : !x->free_list && !x->spares,
            "fast path: its free list is wrong");
    for (SideKind side = SIDE_PUT; !x->fast_path_size && side <= SIDE_GET; side++) {
        Progress made = fast_path_progress(s, side);
        REQUIRE(!memcmp(&made, &x->counted[side], sizeof made), "fast path: the ledger misses some of its elements");
    }
    return NULL;
}

const char *check_header(const Segment *s, u64 file_size) {
    const Header *h = s->h;
    REQUIRE(h->peers_used <= PEER_LIMIT && h->slab_count && h->slab_count <= SLAB_LIMIT && h->closed <= CANCELLED &&
                h->clearing <= 1 && h->unlinked <= 1,
            "header: a field is out of range");
    REQUIRE(h->claimed <= h->count && h->claimed_bytes <= h->nbytes && h->count <= h->total_in &&
                h->count <= file_size / LINE && h->reserved <= file_size / LINE &&
                EXTENDED(s, leased) <= file_size / LINE && EXTENDED(s, disordered) <= h->count &&
                EXTENDED(s, heaped) <= EXTENDED(s, disordered),
            "ledger: the counts contradict each other");
    REQUIRE(s->drops_oldest ? s->storage == &RING_STORAGE && s->extension->overflowing <= 1
                            : !EXTENDED(s, dropped) && !EXTENDED(s, overflowing),
            "ledger: it has dropped elements, but must not");
    REQUIRE(EXTENDED(s, features) & FEATURE_DEPTH ? s->extension->history <= MIN(h->total_in, file_size / LINE)
                                                  : !EXTENDED(s, history) && !EXTENDED(s, with_depth),
            "broadcast: its history is wrong");
    if (s->storage->has_keys)
        REQUIRE(!h->ring && !h->claimed && !EXTENDED(s, disordered) && (h->complete_index || !h->count),
                "index: missing");
    else
        REQUIRE(!(h->ring_size & (h->ring_size - 1)) && ring_cells_needed(s) <= h->ring_size &&
                    h->ring_size <= file_size / 8 && !h->ring == !h->ring_size && !h->incomplete &&
                    !h->complete_index && !h->incomplete_index,
                "ring: wrong size");
    const u64 roots[] = {h->ring,
                         h->garbage,
                         h->retired,
                         h->complete_index,
                         h->incomplete_index,
                         h->reservations,
                         EXTENDED(s, discard_index),
                         EXTENDED(s, newest),
                         EXTENDED(s, free_list)};
    enum { USED_LISTS = TICKET_KINDS - FIRST_EXTENSION_KIND };
    const Extension *x = s->extension;
    const struct {
        const u64 *words;
        u64 count;
    } tables[] = {{roots, sizeof roots / sizeof *roots},
                  {h->slabs, h->slab_count},
                  {h->quick, QUICK_CLASSES},
                  {h->bins[0].first, BINS},
                  {h->bins[1].first, BINS},
                  {(const u64 *)h->lists, 2 * HEADER_LISTS},
                  {x ? (const u64 *)x->lists : roots, x ? 2 * USED_LISTS : 0}};
    for (unsigned t = 0; t < sizeof tables / sizeof *tables; t++)
        for (const u64 *word = tables[t].words; word < tables[t].words + tables[t].count; word++)
            REQUIRE(!*word || is_block(s, *word, file_size), "header: a reference lies outside the heap");
    REQUIRE(!EXTENDED(s, discards) || x->discard_index, "index: missing");
    REQUIRE(!x || (is_zero(x->lists + USED_LISTS, sizeof x->lists - USED_LISTS * sizeof(List)) &&
                   is_zero(x->spare_ledger, sizeof x->spare_ledger) && is_zero(x->spare_lines, sizeof x->spare_lines)),
            "header: room that no feature uses is not empty");
    TRY(x ? check_fast_path(s, file_size) : NULL);
    for (u64 slab = 0; x && slab < SLAB_LIMIT; slab++) {
        FreeTickets free = x->late_slabs[slab];
        bool is_late = slab >= KEPT_SLABS && slab < h->slab_count;
        REQUIRE(!free.first == !free.count && free.count <= (is_late ? slab_tickets(slab) : 0) &&
                    (!free.first || is_block(s, free.first, file_size)),
                "header: a slab's free tickets are wrong");
    }
    for (unsigned j = 0; j < JOURNALS; j++)
        REQUIRE(!h->journals[j].count, "journal: not empty between transactions");
    return NULL;
}

static const char *list_blocks(Audit *a) {
    const Segment *s = a->s;
    u64 room = 0, before = 0;
    for (u64 offset = s->h->identity.heap_start; offset < s->range; offset += before) {
        REQUIRE(is_block(s, offset, a->file_size), "heap: a block lies past the end of the file");
        const Block *b = AT(s, offset);
        REQUIRE(b->before == before, "heap: neighbours disagree about their border");
        before = block_size(b);
        REQUIRE(before && before <= s->range - offset, "heap: a block has an impossible size");
        REQUIRE(b->size & BLOCK_COLD || offset + before <= a->file_size, "heap: a warm block has no pages");
        if (a->count == room) {
            Entry *grown = realloc(a->entries, (room = 2 * room + 64) * sizeof(Entry));
            REQUIRE(grown, "there is no memory to check it");
            a->entries = grown;
        }
        a->entries[a->count++] = (Entry){offset, 0, UNSEEN};
    }
    return NULL;
}

static int by_offset(const void *offset, const void *entry) {
    u64 wanted = *(const u64 *)offset, found = ((const Entry *)entry)->offset;
    return (wanted > found) - (wanted < found);
}

static Entry *entry_at(const Audit *a, u64 offset) {
    return bsearch(&offset, a->entries, a->count, sizeof(Entry), by_offset);
}

/* The block at `offset`, if it is unaccounted for, large enough, and has no flags but `allowed`. */
static void *account(Audit *a, u64 offset, u64 size, u64 allowed) {
    Entry *e = entry_at(a, offset);
    Block *b = e ? AT(a->s, offset) : NULL;
    if (!e || e->use != UNSEEN || block_size(b) < size || b->size & (LINE - 1) & ~allowed)
        return NULL;
    e->use = FOUND;
    return b;
}

static const char *check_free_space(Audit *a) {
    const Header *h = a->s->h;
    u64 free_bytes[2] = {0}, cached = 0;
    Block *b;
    for (unsigned cold = 0; cold < 2; cold++)
        for (unsigned bin = 0; bin < BINS; bin++) {
            u64 flags = BLOCK_FREE | cold * BLOCK_COLD, offset = h->bins[cold].first[bin];
            REQUIRE(mask_has(h->bins[cold].occupied, bin) == !!offset, "heap: a bin's bit is wrong");
            for (u64 prev = 0; offset; prev = offset, offset = b->next) {
                REQUIRE((b = account(a, offset, 0, flags)) && b->size == (block_size(b) | flags) && b->prev == prev &&
                            bin_of(block_size(b)) == bin,
                        "heap: a free list is broken");
                free_bytes[cold] += block_size(b);
            }
        }
    for (u64 lines = 0; lines < QUICK_CLASSES; lines++)
        for (u64 offset = h->quick[lines]; offset; offset = b->next, cached += lines * LINE)
            REQUIRE((b = account(a, offset, 0, 0)) && b->size == lines * LINE, "heap: a quick list is broken");
    for (u64 offset = h->garbage; offset; offset = b->next)
        REQUIRE((b = account(a, offset, 0, 0)), "heap: the garbage list is broken");
    for (u64 offset = h->retired; offset; offset = b->next, free_bytes[1] += block_size(b))
        REQUIRE((b = account(a, offset, 0, BLOCK_COLD)) && b->purged_to > offset &&
                    b->purged_to <= offset + block_size(b),
                "heap: the list of retired blocks is broken");
    REQUIRE(free_bytes[0] == h->warm && cached == h->cached &&
                h->used + free_bytes[0] + free_bytes[1] == a->s->range - h->identity.heap_start,
            "heap: the byte counts are wrong");
    return NULL;
}

static const char *hold(Audit *a, u64 offset, Holders holders) {
    Entry *e = entry_at(a, offset);
    REQUIRE(e && e->use != FOUND && !(((Block *)AT(a->s, offset))->size & BLOCK_FREE),
            "holders: a reference names no record");
    e->holders += holders;
    if (e->use == UNSEEN) {
        e->use = RECORD;
        Record *r = AT(a->s, offset);
        for (offset = r->later_parts; offset; offset = r->next_part)
            REQUIRE((r = account(a, offset, 0, 0)), "holders: a key's parts are broken");
    }
    return NULL;
}

static const char *check_record(Audit *a, u64 offset) {
    const Segment *s = a->s;
    TRY(hold(a, offset, ONE_HOLDER));
    Record *r = AT(s, offset);
    u64 cost = 0;
    FOR_PARTS(s, part, r) {
        u64 size = part->size;
        REQUIRE(size == block_size(part) && part->fields && part->fields <= COMPONENT_LIMIT, "record: bad header");
        Field *f;
        FOR_FIELDS(s, f, part) {
            u64 start = (u64)((char *)f - (char *)part);
            REQUIRE(start + sizeof(Field) <= size && f->rank <= RANK_LIMIT &&
                        start + field_size(f->rank, f->text_length) <= f->offset && f->offset <= size &&
                        f->nbytes <= size - f->offset &&
                        f->index < (mask_words(s) ? s->h->identity.key_components : part->fields),
                    "record: a component lies outside it");
            cost += mask_includes(s, record_mask(r), f->index) ? field_cost(f) : 0;
        }
    }
    REQUIRE(cost == r->cost, "record: its cost is not that of its components");
    return NULL;
}

static const char *check_staged(Audit *a, u64 offset) {
    TRY(check_record(a, offset));
    a->staged_bytes += ((Record *)AT(a->s, offset))->cost;
    return NULL;
}

static const char *check_ring(Audit *a) {
    const Header *h = a->s->h;
    REQUIRE(!h->ring || account(a, h->ring, LINE + h->ring_size * sizeof(u64), 0), "ring: not a block");
    u64 claimed_bytes = 0;
    for (u64 i = 0; i < h->count; i++) {
        TRY(check_staged(a, *ring_cell(a->s, i)));
        claimed_bytes += i < h->claimed ? ring_at(a->s, i)->cost : 0;
        REQUIRE(i <= EXTENDED(a->s, disordered) || ring_at(a->s, i - 1)->serial <= ring_at(a->s, i)->serial,
                "ring: its elements are out of order");
    }
    REQUIRE(claimed_bytes == h->claimed_bytes, "ledger: the claimed bytes are wrong");
    REQUIRE(!a->s->drops_oldest || a->s->extension->clears ||
                h->total_in == h->total_out + h->count + a->s->extension->dropped,
            "ledger: an element is neither staged, read nor dropped");
    return NULL;
}

static const char *check_free_list(Audit *a) {
    const Extension *x = a->s->extension;
    REQUIRE(account(a, x->free_list, LINE + FREE_LIST_CELLS * sizeof(u64), 0),
            "fast path: its free list is not a block");
    for (u64 i = 0; i < x->spares; i++) {
        const Record *r = account(a, *free_list_cell(a->s, x->oldest_spare + i), 0, 0);
        REQUIRE(r && r->size == x->fast_path_size && r->holders == ONE_HOLDER, "fast path: a spare record is broken");
    }
    return NULL;
}

typedef const char *LeafCheck(Audit *, u64 offset, i64 key);

static const char *check_keyed_record(Audit *a, u64 offset, i64 key) {
    TRY(hold(a, offset, 0));
    const Record *r = AT(a->s, offset);
    REQUIRE(r->key == key, "index: a key names another's record");
    a->hidden += record_is_hidden(r);
    return record_is_hidden(r) ? NULL : check_staged(a, offset);
}

static const char *check_discard(Audit *a, u64 offset, i64 key) {
    const Ticket *t = is_ticket(a->s, offset) ? AT(a->s, offset) : NULL;
    REQUIRE(t && t->kind == TICKET_DISCARD && t->key == key, "index: a discard names no such ticket");
    return NULL;
}

/* Every key under the node must lie between `least` and `most`, inclusive. */
static const char *check_node(Audit *a, u64 offset, const Node *parent, i64 least, i64 most, LeafCheck *check_leaf,
                              u64 *keys) {
    const Node *n = account(a, offset, sizeof(Node), 0);
    REQUIRE(n && n->count <= NODE_KEYS && n->level < DEPTH_LIMIT && (n->count || (!parent && !n->level)) &&
                (!parent || n->level + 1 == parent->level),
            "index: a node is broken");
    for (u64 i = 0; i < n->count; i++) {
        i64 low = n->level && !i ? least : n->keys[i];
        bool last = i + 1 == n->count;
        REQUIRE(least <= low && low <= most && (last || low < n->keys[i + 1]), "index: keys are out of order");
        if (n->level) {
            TRY(check_node(a, n->values[i], n, low, last ? most : n->keys[i + 1] - 1, check_leaf, keys));
        } else {
            TRY(check_leaf(a, n->values[i], low));
            ++*keys;
        }
    }
    return NULL;
}

static const char *check_index(Audit *a, u64 root, LeafCheck *check_leaf, u64 expected) {
    u64 keys = 0, hidden = a->hidden;
    if (root)
        TRY(check_node(a, root, NULL, INT64_MIN, INT64_MAX, check_leaf, &keys));
    REQUIRE(keys == expected + a->hidden - hidden, "ledger: the count is not that of the index");
    return NULL;
}

/* `late_slab` is what each ticket of a free list must say. */
static const char *check_list(const Segment *s, List list, u64 kind, u64 expected, u64 late_slab) {
    u64 prev = 0, length = 0;
    for (u64 offset = list.first; offset; length++) {
        REQUIRE(length < expected && is_ticket(s, offset), "waiters: a list is broken");
        const Ticket *t = AT(s, offset);
        REQUIRE(t->kind == kind && (kind == TICKET_FREE ? t->late_slab == late_slab : t->prev == prev),
                "waiters: a list is broken");
        prev = offset;
        offset = t->next;
    }
    REQUIRE(length == expected && (kind == TICKET_FREE || list.last == prev), "waiters: a list misses a ticket");
    return NULL;
}

static const char *check_ticket(Audit *a, const Ticket *t) {
    REQUIRE(!t->late_slab || (a->s->extension && t->late_slab >= KEPT_SLABS &&
                              t->late_slab == slab_of(a->s, OFFSET(a->s, t), a->s->h->slab_count)),
            "holders: a ticket names another slab");
    switch (t->kind) {
    case TICKET_WRITER:
    case TICKET_READER:
    case TICKET_WATCHER:
        REQUIRE(is_ticket(a->s, t->notifier), "waiters: one has no semaphore");
        return NULL;
    case TICKET_LOST:
    case TICKET_LAST_CONSUMER:
        REQUIRE(!t->traceback ||
                    (t->traceback_length < a->file_size && account(a, t->traceback, LINE + t->traceback_length, 0)),
                "holders: a traceback is missing");
        return NULL;
    case TICKET_RESERVATION:
    case TICKET_VIEW:
    case TICKET_PEEK:
        return hold(a, t->record, ticket_holders(t));
    case TICKET_BATCH:
        for (u64 offset = t->record, left = a->count; offset; offset = ((Record *)AT(a->s, offset))->next_in_batch) {
            REQUIRE(left--, "holders: a batch is circular");
            TRY(hold(a, offset, ONE_HOLDER));
        }
        return NULL;
    case TICKET_LEASE:
        REQUIRE(t->elements && t->elements <= (t->flags & WANT_BATCH ? a->count : 1), "holders: a lease is broken");
        for (u64 offset = t->record, left = t->elements; left--; offset = ((Record *)AT(a->s, offset))->next_in_batch)
            TRY(check_record(a, offset));
        Record *r = AT(a->s, t->record);
        a->hidden -= record_is_hidden(r);
        REQUIRE(!a->s->storage->has_keys || record_is_hidden(r) == (keyed_entry(a->s, r->key) == r),
                "index: it disagrees with a lease");
    }
    return NULL;
}

/* The bits of `path` above `bit` have led here. `left` is how many more tickets there can be. */
static const char *check_reservations(const Segment *s, u64 offset, u64 path, u64 bit, u64 *left) {
    for (const Ticket *t; offset; offset = t->children[0], bit >>= 1) {
        REQUIRE((*left)-- && is_ticket(s, offset), "index: the tree of reservations is broken");
        t = AT(s, offset);
        REQUIRE(t->kind == TICKET_RESERVATION && (bit || !t->children[1]) &&
                    (reservation_path(t->key) & (bit ? -(bit << 1) : UINT64_MAX)) == path,
                "index: the tree of reservations is broken");
        TRY(check_reservations(s, t->children[1], path | bit, bit >> 1, left));
    }
    return NULL;
}

static bool is_kind(const Segment *s, u64 kind) {
    return kind <= TICKET_NOTIFIER ||
           (s->extension && kind < TICKET_KINDS && (kind <= TICKET_DISCARD || ticket_list(s, kind)));
}

static const char *check_tickets(Audit *a) {
    const Segment *s = a->s;
    const Header *h = s->h;
    for (u64 slab = 0; slab < h->slab_count; slab++)
        REQUIRE(account(a, h->slabs[slab], LINE + slab_tickets(slab) * sizeof(Ticket), 0),
                "holders: a slab is not a block");
    u64 of_kind[TICKET_KINDS] = {0}, elements = 0, bytes = 0, leased = 0;
    Ticket *t;
    for (u64 i = 0; (t = ticket_at(s, i)); i++) {
        REQUIRE(is_kind(s, t->kind), "holders: a ticket is of no kind");
        REQUIRE(t->kind == TICKET_FREE || slabs_skip_unused(s, i, UINT64_MAX) == i,
                "holders: scans would miss a ticket");
        of_kind[t->kind]++;
        TRY(check_ticket(a, t));
        elements += t->kind == TICKET_RESERVATION ? t->elements : 0;
        bytes += t->kind == TICKET_RESERVATION ? t->bytes : 0;
        leased += t->kind == TICKET_LEASE ? t->elements : 0;
    }
    REQUIRE(leased == EXTENDED(s, leased) && !a->hidden && of_kind[TICKET_DISCARD] == EXTENDED(s, discards),
            "ledger: it differs from what is leased and discarded");
    REQUIRE(of_kind[TICKET_FREE] == h->free_tickets, "holders: the count of free tickets is wrong");
    for (u64 slab = KEPT_SLABS; s->extension && slab < h->slab_count; slab++) {
        FreeTickets free = s->extension->late_slabs[slab];
        TRY(check_list(s, (List){.first = free.first}, TICKET_FREE, free.count, slab));
        of_kind[TICKET_FREE] -= free.count;
    }
    for (u64 kind = 0; kind < TICKET_KINDS; kind++)
        if (ticket_list(s, kind))
            TRY(check_list(s, *ticket_list(s, kind), kind, of_kind[kind], 0));
    REQUIRE(elements == h->reserved && bytes + a->staged_bytes == h->nbytes,
            "ledger: it differs from what is staged and reserved");
    TRY(check_reservations(s, h->reservations, 0, (u64)1 << 63, &of_kind[TICKET_RESERVATION]));
    const Ticket *first = follow(s, h->lists[TICKET_READER].first);
    REQUIRE(!h->claimed || (first && h->claimed <= first->elements), "ledger: a claim has no reader");
    return NULL;
}

/* The lists and the ring have been checked. */
static const char *check_broadcast(Audit *a) {
    const Segment *s = a->s;
    const Header *h = s->h;
    u64 subscriptions = 0, with_depth = 0, unread = 0, oldest = h->total_in - h->count;
    FOR_LIST(s, t, TICKET_SUBSCRIPTION) {
        REQUIRE(t->serial <= h->total_in, "broadcast: a subscription is past the end");
        subscriptions += subscription_is_ordinary(t);
        with_depth += t->flags & WANT_DEPTH && t->elements;
        unread += subscription_is_ordinary(t) ? h->total_in - MAX(t->serial, oldest) : 0;
    }
    for (u64 serial = h->total_in - s->extension->history; serial < h->total_in; serial++) {
        TRY(check_record(a, *ring_cell_of_serial(s, serial)));
        REQUIRE(((Record *)AT(s, *ring_cell_of_serial(s, serial)))->serial == serial,
                "broadcast: its history is wrong");
    }
    for (u64 i = 0; i < h->count; i++) {
        REQUIRE(ring_at(s, i)->serial == oldest + i && ring_at(s, i)->unread_by,
                "broadcast: an element is out of place");
        unread -= ring_at(s, i)->unread_by;
    }
    REQUIRE(!unread && subscriptions == s->extension->subscriptions && with_depth == s->extension->with_depth,
            "broadcast: its counts are not those of its subscriptions");
    return s->extension->newest ? check_record(a, s->extension->newest) : NULL;
}

static const char *audit(Audit *a) {
    const Header *h = a->s->h;
    TRY(check_header(a->s, a->file_size));
    TRY(list_blocks(a));
    TRY(check_free_space(a));
    TRY(a->s->storage->has_keys ? check_index(a, h->complete_index, check_keyed_record, h->count) : check_ring(a));
    TRY(check_index(a, h->incomplete_index, check_keyed_record, h->incomplete));
    TRY(fast_path_size(a->s) ? check_free_list(a) : NULL);
    TRY(check_tickets(a));
    TRY(check_index(a, EXTENDED(a->s, discard_index), check_discard, EXTENDED(a->s, discards)));
    TRY(a->s->storage->is_broadcast ? check_broadcast(a) : NULL);
    for (const Entry *e = a->entries; e < a->entries + a->count; e++) {
        REQUIRE(e->use != UNSEEN, "heap: a block has leaked");
        REQUIRE(e->use != RECORD || ((Record *)AT(a->s, e->offset))->holders == e->holders,
                "holders: a record's count is wrong");
    }
    return NULL;
}

const char *check_all(const Segment *s, u64 file_size) {
    Audit a = {.s = s, .file_size = file_size};
    const char *problem = audit(&a);
    free(a.entries);
    return problem;
}
