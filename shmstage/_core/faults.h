/* Fault injection, compiled into the test build alone (-DSHMSTAGE_FAULTS). */
#pragma once

#ifdef SHMSTAGE_FAULTS
#include <signal.h>

typedef struct {
    long crash_in, fail_in; /* countdowns; 0 is off */
    int signal;
    int no_rollback;
} Faults;
extern Faults faults;

#define CRASH_POINT() (void)(faults.crash_in && !--faults.crash_in && raise(faults.signal))
/* Once allocation has failed it keeps failing, as on a full file system. */
#define ALLOCATION_FAILS() (faults.fail_in && (faults.fail_in == 1 || !--faults.fail_in))
#define ROLLBACK_IS_OFF() faults.no_rollback
#else
#define CRASH_POINT() (void)0
#define ALLOCATION_FAILS() false
#define ROLLBACK_IS_OFF() false
#endif
