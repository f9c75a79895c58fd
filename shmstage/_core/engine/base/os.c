/* The system calls that the engine relies on. */
#include "base.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

static u64 read_clock(clockid_t clock) {
    struct timespec t;
    clock_gettime(clock, &t);
    return (u64)t.tv_sec * 1000000000 + (u64)t.tv_nsec;
}

static struct timespec as_timespec(u64 nanoseconds) {
    return (struct timespec){(time_t)(nanoseconds / 1000000000), (long)(nanoseconds % 1000000000)};
}

u64 os_now(void) { return read_clock(CLOCK_MONOTONIC); }
u64 os_coarse_now(void) { return read_clock(CLOCK_MONOTONIC_COARSE); }
u64 os_wall_time(void) { return read_clock(CLOCK_REALTIME); }
u64 os_page(void) { return (u64)getpagesize(); }

void os_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

void os_sleep(u64 duration) {
    struct timespec t = as_timespec(duration);
    nanosleep(&t, NULL);
    COUNT_SLEEP(duration);
}

/* NULL before glibc 2.30, and in musl. It is looked up at run time, so that a wheel built on an old system uses it. */
extern int sem_clockwait(sem_t *, clockid_t, const struct timespec *) __attribute__((weak, visibility("default")));

bool os_sleep_on(sem_t *semaphore, u64 duration) {
    struct timespec until = as_timespec((sem_clockwait ? os_now() : os_wall_time()) + duration);
    bool posted =
        !(sem_clockwait ? sem_clockwait(semaphore, CLOCK_MONOTONIC, &until) : sem_timedwait(semaphore, &until));
    COUNT_SLEEP(posted ? 0 : duration);
    return posted;
}

/* glibc and musl both say in the third int whether a semaphore is shared, with opposite meanings. */
bool os_semaphore_is_ours(const sem_t *semaphore) {
    sem_t ours = {0};
    sem_init(&ours, 1, 0);
    return ((const int *)semaphore)[2] == ((const int *)&ours)[2];
}

int os_reopen(int fd) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return open(path, O_RDWR | O_CLOEXEC);
}

int os_lock_byte(int fd, u64 byte, short type) {
    struct flock lock = {.l_type = type, .l_start = (off_t)byte, .l_len = 1};
    return fcntl(fd, F_OFD_SETLK, &lock);
}

/* If the kernel does not answer we say yes, because a live peer must never be taken for dead. */
bool os_byte_is_locked(int fd, u64 byte) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = (off_t)byte, .l_len = 1};
    return fcntl(fd, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

/* A signal makes the kernel undo a whole call. So each call is short enough to finish between a profiler's signals. */
bool os_allocate(Segment *s, u64 offset, u64 length) {
    u64 end = MIN(offset + length, s->range);
    while (offset < end) {
        u64 step = MIN(end - offset, 2 * MIB);
        int error = ALLOCATION_FAILS() ? ENOSPC : posix_fallocate(s->fd, (off_t)offset, (off_t)step);
        if (error && error != EINTR)
            return false;
        offset += error ? 0 : step;
        CRASH_POINT();
    }
    if (s->h)
        for (u64 seen = LOAD(s->h->extent); seen < end;)
            if (atomic_compare_exchange_weak(&s->h->extent, &seen, end))
                break;
    return true;
}

/* Kernels before 5.14 refuse, which only costs time. */
void os_populate(Segment *s, u64 offset, u64 length) {
    u64 start = offset & ~(os_page() - 1);
    madvise(AT(s, start), offset + length - start, MADV_POPULATE_WRITE);
}

void os_punch(Segment *s, u64 start, u64 end) {
    start = round_up(start, os_page());
    end &= ~(os_page() - 1);
    if (start < end)
        fallocate(s->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)start, (off_t)(end - start));
    CRASH_POINT();
}

/* The file system of a private segment has no size, so there the address range is the limit. */
u64 os_free_bytes(const Segment *s) {
    struct statfs fs;
    if (fstatfs(s->fd, &fs) != 0 || fs.f_blocks == 0)
        return s->range;
    return fs.f_bavail * (u64)fs.f_bsize;
}
