/* Undo journal. Every store under the lock that others could depend on goes through SET, so the next holder can roll
 * back whatever a killed process left half done. The stores between two commits are a transaction. */
#pragma once

#include <stdlib.h>

/* Release stores keep the order entry, count, value for the compiler and the CPU alike. */
static inline void journal_set(Segment *s, u64 *word, u64 value) {
    Journal *j = s->journal;
    u64 n = atomic_load_explicit(&j->count, memory_order_relaxed);
    /* The tests show that no transaction is this long. If one were, dying would lose nothing, and overrunning would. */
    if (__builtin_expect(n >= JOURNAL_ENTRIES, 0))
        abort();
    j->entries[n].offset = OFFSET(s, word);
    j->entries[n].old = *word;
    /* No crash point is needed before this store: nobody reads an entry that is past the count. */
    STORE(j->count, n + 1);
    CRASH_POINT();
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
    CRASH_POINT();
}

#define SET(s, word, value) journal_set(s, (u64 *)&(word), (u64)(value))
#define ADD(s, word, amount) SET(s, word, (word) + (amount))
#define SUBTRACT(s, word, amount) SET(s, word, (word) - (amount))

/* A store that a rollback need not undo: to a hint, or to memory that nothing will refer to after one. */
#define SET_UNJOURNALLED(word, value) ((word) = (value))

/* Makes the transaction final. The shared state must be consistent here. */
static inline void journal_commit(Segment *s) {
    CHECK_TRANSACTION(s);
    STORE(s->journal->count, 0);
    /* A block that was just freed may now be overwritten without the journal. That must not be seen any earlier. */
    atomic_thread_fence(memory_order_release);
    CRASH_POINT();
}

/* Undoes a dead holder's transaction. Returns false if a journal is damaged. */
bool journal_roll_back(Segment *s);
