/* Rollback. It restores old values, newest first, and only then empties the journal. So if the process that does it
 * is killed, the next holder can simply do it again. */
#include "base.h"

static bool is_sound(const Segment *s, const Journal *j) {
    if (j->count > JOURNAL_ENTRIES)
        return false;
    for (u64 i = 0; i < j->count; i++) {
        u64 offset = j->entries[i].offset;
        if (offset % 8 || offset < offsetof(Header, count) || offset >= s->h->extent)
            return false;
    }
    return true;
}

/* It looks at every journal, because the dead holder may have died while it rolled back that of another. */
bool journal_roll_back(Segment *s) {
    for (Journal *j = s->h->journals; j < s->h->journals + JOURNALS; j++) {
        if (!is_sound(s, j))
            return false;
        for (u64 i = ROLLBACK_IS_OFF() ? 0 : LOAD(j->count); i--;) {
            *(u64 *)AT(s, j->entries[i].offset) = j->entries[i].old;
            CRASH_POINT();
        }
        STORE(j->count, 0);
        CRASH_POINT();
    }
    return true;
}
