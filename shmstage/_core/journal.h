/* Undo journal. Every store to shared state under the lock goes through SET, so the next holder can
 * roll back whatever a killed process left half done. Release stores keep the order entry, count,
 * value for the compiler and the CPU alike. */
#pragma once

#include <stdlib.h>

static inline void journal_set(Segment *s, u64 *word, u64 value) {
    Journal *j = s->journal;
    u64 n = atomic_load_explicit(&j->count, memory_order_relaxed);
    /* No transaction comes near this size. Dying here is safe, and overrunning is not. */
    if (__builtin_expect(n >= JOURNAL_ENTRIES, 0))
        abort();
    j->entries[n].offset = OFFSET(s, word);
    j->entries[n].old = *word;
    CRASH_POINT();
    STORE(j->count, n + 1);
    CRASH_POINT();
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
    CRASH_POINT();
}

#define SET(s, word, value) journal_set(s, (u64 *)&(word), (u64)(value))
#define ADD(s, word, amount) SET(s, word, (word) + (amount))
#define SUBTRACT(s, word, amount) SET(s, word, (word) - (amount))

/* Makes everything so far final. The state must be whole here. */
static inline void journal_commit(Segment *s) {
    STORE(s->journal->count, 0);
    /* Unjournalled stores to a block that was just freed must not come before this. */
    atomic_thread_fence(memory_order_release);
    CRASH_POINT();
}
