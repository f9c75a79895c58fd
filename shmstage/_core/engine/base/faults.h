/* Fault injection and checks of the journal's rules. They exist only in the tests' build, with -DSHMSTAGE_FAULTS. */
#pragma once

#ifdef SHMSTAGE_FAULTS
#include <signal.h>

/* The tests set these through ctypes. */
typedef struct {
    long crash_in; /* crash points to go until `signal` is raised; 0 is never */
    long fail_in;  /* page allocations to go until they fail; 0 is never */
    int signal;
    int no_rollback;          /* leaves a dead holder's work in place, to show that the tests notice */
    u64 poll_interval;        /* replaces POLL_INTERVAL if it is set, so that polling cannot hide a lost wake-up */
    u64 slept;                /* nanoseconds, over the sleeps that ran their full time */
    u64 *longest_transaction; /* if set, it is raised to the most journal entries that any transaction has had */
    int (*python_point)(int is_own_thread); /* runs where Python could, and returns a signal to raise, or 0 */
    int starves;                            /* no tuple can be allocated */
} Faults;
extern Faults faults;

void faults_watch_ledger(const Segment *s); /* NULL stops that */
void faults_check_transaction(const Segment *s);
void faults_require_no_transaction(const Segment *s, const char *function);

#define CRASH_POINT() (void)(faults.crash_in && !--faults.crash_in && raise(faults.signal))
/* Once allocation has failed it keeps failing, as on a full file system. */
#define ALLOCATION_FAILS() (faults.fail_in && (faults.fail_in == 1 || !--faults.fail_in))
#define ROLLBACK_IS_OFF() faults.no_rollback
#define STRETCHED(interval) (faults.poll_interval ? faults.poll_interval : (interval))
#define COUNT_SLEEP(duration) __atomic_fetch_add(&faults.slept, duration, __ATOMIC_RELAXED)
#define WATCH_LEDGER(s) faults_watch_ledger(s)
#define CHECK_TRANSACTION(s) faults_check_transaction(s)
/* Opens each function that may commit on its way. Its caller must have no stores that are not yet committed. */
#define MAY_COMMIT(s) faults_require_no_transaction(s, __func__)
#else
#define CRASH_POINT() (void)0
#define ALLOCATION_FAILS() false
#define ROLLBACK_IS_OFF() false
#define STRETCHED(interval) (interval)
#define COUNT_SLEEP(duration) (void)0
#define WATCH_LEDGER(s) (void)0
#define CHECK_TRANSACTION(s) (void)0
#define MAY_COMMIT(s) (void)0
#endif
