/* Checks that the engine keeps the journal's rules. A breach ends the process. See faults.h. */
#include "base.h"

#ifdef SHMSTAGE_FAULTS
#include <stdio.h>
#include <string.h>

__attribute__((visibility("default"), used)) Faults faults;

/* The segment whose lock we hold, and what it was like at the last commit. A process holds one lock at a time. */
static const Header *watched;
static u64 header_before[offsetof(Header, next_sweep) / 8], extension_before[offsetof(Extension, counters) / 8];

void faults_watch_ledger(const Segment *s) {
    watched = s ? s->h : NULL;
    if (s)
        memcpy(header_before, s->h, sizeof header_before);
    if (s && s->extension)
        memcpy(extension_before, s->extension, sizeof extension_before);
}

static bool is_journalled(const Segment *s, const u64 *word) {
    for (u64 i = 0; i < s->journal->count; i++)
        if (s->journal->entries[i].offset == OFFSET(s, word))
            return true;
    return word == &s->h->slab_count; /* the one exception, which layout.h explains */
}

static void require_journalled(const Segment *s, const u64 *now, const u64 *before, u64 first, u64 end) {
    for (u64 i = first; i < end; i++)
        if (now[i] != before[i] && !is_journalled(s, &now[i])) {
            fprintf(stderr, "the word at %lu was changed without the journal\n", (unsigned long)OFFSET(s, &now[i]));
            abort();
        }
}

void faults_check_transaction(const Segment *s) {
    if (faults.longest_transaction)
        *faults.longest_transaction = MAX(*faults.longest_transaction, s->journal->count);
    if (watched != s->h)
        return;
    require_journalled(s, (const u64 *)s->h, header_before, offsetof(Header, count) / 8, sizeof header_before / 8);
    if (s->extension)
        require_journalled(s, (const u64 *)s->extension, extension_before, 0, sizeof extension_before / 8);
    faults_watch_ledger(s);
}

void faults_require_no_transaction(const Segment *s, const char *function) {
    if (s->journal->count) {
        fprintf(stderr, "%s may commit, but was called in the middle of a transaction\n", function);
        abort();
    }
}
#endif
