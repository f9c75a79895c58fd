/* The engine as the binding sees it. It has no Python in it. Its layers, each of which calls only those before it, are
 * base, heap, storage, delivery, and the files of this folder. */
#pragma once

#include "engine/delivery/delivery.h"

/* lock.c. A critical section is lock_try or lock_take_over, then lock_enter, the work, and lock_release. */
bool lock_try(Segment *s, unsigned spins);
bool lock_take_over(Segment *s);   /* succeeds only if whoever keeps us out is dead */
u64 lock_holder(const Segment *s); /* whoever that is, or 0 */
/* Finishes or undoes what others have left. If the journal is damaged, it gives the lock up and returns false. */
bool lock_enter(Segment *s);
bool lock_recover(Segment *s); /* just the undoing, for a caller that must check the segment before lock_enter */
void lock_release(Segment *s); /* commits, and wakes whoever can now go */
void lock_forfeit(Segment *s); /* leaves the lock as a dead holder would, and touches nothing else */

/* counts.c. All but the first need no lock. */
typedef struct {
    u64 size, nbytes, total_in, total_out, bytes_in, bytes_out;
} Counts;
void counts_show(Segment *s);
Counts counts_now(const Segment *s);
u64 counts_total(const Segment *s, SideKind side); /* just total_in or total_out */
u64 counts_leased(const Segment *s); /* elements in open leases, less one that the fast path has acknowledged */
/* When elements were last read, and when they were last read or written. Each is 0 if that is not known. */
typedef struct {
    u64 read_at, moved_at;
} Activity;
Activity counts_activity(const Segment *s, Counts now);
/* Whether elements have come back from leases, and none has left for good since. */
bool counts_keep_returning(const Segment *s, Counts now);
void counts_note(Segment *s); /* needs no lock. A handle that is in use calls it regularly, before a call. */

/* segment.c. These need no lock. */
#define FIRST_HEAP (48 * KIB) /* the warm block that a new segment starts with */
/* Makes an empty container in an empty file, which `address` maps. The caller then writes the description. */
Status segment_format(Segment *s, void *address, const Identity *identity);
/* Chooses the rules for the format and features of a mapped segment, whose identity the caller has verified. */
void segment_open(Segment *s);
void segment_mark(Segment *s, u64 marks);

/* check.c. These return what is wrong, or NULL. They need the lock or a private copy, and trust no offset. */
const char *check_header(const Segment *s, u64 file_size); /* in constant time */
const char *check_all(const Segment *s, u64 file_size);
