/* Prints the nanoseconds that a cache line takes between the two cores that are its arguments. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { ROUNDS = 20, HOPS = 2000 };
static _Alignas(128) atomic_long ball;

static void move_to(const char *core) {
    cpu_set_t cores = {0};
    CPU_SET(atoi(core), &cores);
    sched_setaffinity(0, sizeof cores, &cores);
}

static void play(long first, long end) {
    for (long hop = first; hop < end; hop += 2) {
        while (atomic_load_explicit(&ball, memory_order_acquire) != hop) {
        }
        atomic_store_explicit(&ball, hop + 1, memory_order_release);
    }
}

static void *answer(void *core) {
    move_to(core);
    play(1, ROUNDS * HOPS);
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return 1e9 * time.tv_sec + time.tv_nsec;
}

int main(int count, char **cores) {
    pthread_t other;
    pthread_create(&other, NULL, answer, cores[2]);
    move_to(cores[1]);
    double least = 1e18;
    for (long round = 0; round < ROUNDS; round++) {
        double start = now();
        play(round * HOPS, (round + 1) * HOPS);
        double each = (now() - start) / HOPS;
        least = each < least ? each : least;
    }
    printf("%f\n", least);
    return pthread_join(other, NULL);
}
