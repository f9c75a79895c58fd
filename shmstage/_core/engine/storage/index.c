/* The key index: a B+ tree of records, or of tickets. Full nodes are split on the way down, one per transaction,
 * and a node goes only when it is empty, so every transaction is small. Only the root may be empty. */
#include "storage.h"

#include <string.h>

/* How many keys from `from` on are at most `key`. It reads them all, so that their cache misses overlap. */
static u64 count_up_to(const Node *n, u64 from, i64 key) {
    for (unsigned line = 1; line < sizeof(Node) / LINE; line++)
        __builtin_prefetch((const char *)n + line * LINE);
    u64 found = 0;
    for (u64 i = from; i < n->count; i++)
        found += n->keys[i] <= key;
    return found;
}

static Node *leaf_for(const Segment *s, u64 root, i64 key) {
    Node *n = AT(s, root);
    while (n->level)
        n = AT(s, n->values[count_up_to(n, 1, key)]);
    return n;
}

void *index_find(const Segment *s, u64 root, i64 key) {
    if (!root)
        return NULL;
    const Node *n = leaf_for(s, root, key);
    u64 i = count_up_to(n, 0, key);
    return i && n->keys[i - 1] == key ? AT(s, n->values[i - 1]) : NULL;
}

void *index_first(const Segment *s, u64 root) {
    const Node *n = AT(s, root);
    while (n->level)
        n = AT(s, n->values[0]);
    return AT(s, n->values[0]);
}

void *index_search(const Segment *s, u64 root, bool (*stops)(void *value, void *argument), void *argument) {
    const Node *n = follow(s, root);
    void *found = NULL;
    for (u64 i = 0; n && !found && i < n->count; i++)
        if (n->level)
            found = index_search(s, n->values[i], stops, argument);
        else if (stops(AT(s, n->values[i]), argument))
            found = AT(s, n->values[i]);
    return found;
}

static void put_entry(Segment *s, Node *n, u64 position, i64 key, u64 value) {
    for (u64 i = n->count; i > position; i--) {
        SET(s, n->keys[i], n->keys[i - 1]);
        SET(s, n->values[i], n->values[i - 1]);
    }
    SET(s, n->keys[position], key);
    SET(s, n->values[position], value);
    ADD(s, n->count, 1);
}

static void cut_entry(Segment *s, Node *n, u64 position) {
    for (u64 i = position + 1; i < n->count; i++) {
        SET(s, n->keys[i - 1], n->keys[i]);
        SET(s, n->values[i - 1], n->values[i]);
    }
    SUBTRACT(s, n->count, 1);
}

static Status split(Segment *s, Node *parent, u64 position) {
    void *block;
    Status status = heap_alloc(s, sizeof(Node), false, &block);
    if (status)
        return status;
    Node *left = AT(s, parent->values[position]), *right = block;
    u64 kept = NODE_KEYS / 2;
    SET_UNJOURNALLED(right->level, left->level);
    SET_UNJOURNALLED(right->count, NODE_KEYS - kept);
    memcpy(right->keys, left->keys + kept, right->count * sizeof(i64));
    memcpy(right->values, left->values + kept, right->count * sizeof(u64));
    SET(s, left->count, kept);
    put_entry(s, parent, position + 1, right->keys[0], OFFSET(s, right));
    journal_commit(s);
    return ST_OK;
}

static Status add_root(Segment *s, u64 *root) {
    void *block;
    Status status = heap_alloc(s, sizeof(Node), false, &block);
    if (status)
        return status;
    Node *n = block, *old = follow(s, *root);
    SET_UNJOURNALLED(n->level, old ? old->level + 1 : 0);
    SET_UNJOURNALLED(n->count, old != NULL);
    SET_UNJOURNALLED(n->values[0], *root);
    SET(s, *root, OFFSET(s, n));
    journal_commit(s);
    return ST_OK;
}

Status index_make_room(Segment *s, u64 *root, i64 key) {
    MAY_COMMIT(s);
    Status status;
    if ((!*root || ((Node *)AT(s, *root))->count == NODE_KEYS) && (status = add_root(s, root)))
        return status;
    for (Node *n = AT(s, *root); n->level;) {
        u64 position = count_up_to(n, 1, key);
        Node *child = AT(s, n->values[position]);
        if (child->count < NODE_KEYS)
            n = child;
        else if ((status = split(s, n, position)))
            return status;
    }
    return ST_OK;
}

void index_insert(Segment *s, u64 root, i64 key, void *value) {
    Node *n = leaf_for(s, root, key);
    put_entry(s, n, count_up_to(n, 0, key), key, OFFSET(s, value));
}

void index_replace(Segment *s, u64 root, i64 key, void *value) {
    Node *n = leaf_for(s, root, key);
    SET(s, n->values[count_up_to(n, 0, key) - 1], OFFSET(s, value));
}

static void remove_below(Segment *s, Node *n, i64 key) {
    if (!n->level) {
        cut_entry(s, n, count_up_to(n, 0, key) - 1);
        return;
    }
    u64 position = count_up_to(n, 1, key);
    Node *child = AT(s, n->values[position]);
    remove_below(s, child, key);
    if (!child->count) {
        heap_free_later(s, &child->block, &child->block);
        cut_entry(s, n, position);
    }
}

void index_remove(Segment *s, u64 *root, i64 key) {
    Node *n = AT(s, *root);
    remove_below(s, n, key);
    for (; n->level && n->count == 1; n = AT(s, *root)) {
        SET(s, *root, n->values[0]);
        heap_free_later(s, &n->block, &n->block);
    }
    if (n->level && !n->count)
        SET(s, n->level, 0);
}
