/* The mappings behind readers' arrays. No write to such an array may reach anyone else, yet reading must need no copy.
 *
 * A private mapping of the file gives that: it shows what writers store, until a write copies the page. A new mapping
 * costs more than a copy, so a handle keeps a few, and drops their copied pages as each array goes. A page of a private
 * alias serves one array at a time. A reader that has its record to itself gets a shared alias, where writing is free,
 * and that is made private before a fork. */
#include "binding.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4
#endif
#define SHORTEST_ALIAS (16 * MIB)
#define PAGE_IS_PRESENT ((u64)1 << 63) /* bits of an entry in /proc/self/pagemap */
#define PAGE_IS_SWAPPED ((u64)1 << 62)
#define PAGE_IS_THE_FILES ((u64)1 << 61)
enum { MOST_ALONE = 8192 }; /* Linux allows a process about 65,000 mappings, and malloc needs some */

static int pagemap = -1; /* open while the process has a private alias */
static u64 private_aliases, mapped_alone;

/* gVisor has none. It also copies the neighbours of a page that is written to, so no private mapping can be reused. */
static bool has_pagemap(void) {
    static bool is_missing;
    if (pagemap < 0 && !is_missing && (pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC)) < 0)
        is_missing = errno == ENOENT || errno == EACCES;
    return pagemap >= 0;
}

static void pagemap_close(void) {
    if (pagemap >= 0)
        close(pagemap);
    pagemap = -1;
}

/* The first write to a page of a private mapping is a page fault. So a process that has had none has copied no page,
 * and that is much quicker to ask than the pagemap. Asking when an array goes serves for those that come after. */
static u64 faults_seen, earlier_generations;

u64 alias_faults_seen(void) { return faults_seen; }

static bool has_faulted_since(u64 seen) {
    struct rusage usage;
    if (getrusage(RUSAGE_SELF, &usage) || !usage.ru_minflt)
        return true;
    faults_seen = earlier_generations + (u64)usage.ru_minflt + (u64)usage.ru_majflt;
    return faults_seen != seen;
}

/* The child's count of faults starts anew, and the parent's pagemap is not its own. */
void aliases_after_fork(void) {
    earlier_generations = faults_seen + 1;
    pagemap_close();
}

/* How many of these pages writes have copied. If the kernel does not say, all count. */
static u64 copied_pages(const char *start, u64 pages) {
    u64 entries[1024], copied = 0, first = (u64)start / os_page();
    for (u64 done = 0, step; done < pages; done += step) {
        step = MIN(pages - done, sizeof entries / sizeof *entries);
        if (!has_pagemap() || pread(pagemap, entries, 8 * step, (off_t)(8 * (first + done))) != (ssize_t)(8 * step))
            return pages;
        for (u64 i = 0; i < step; i++)
            copied += entries[i] & (PAGE_IS_PRESENT | PAGE_IS_SWAPPED) && !(entries[i] & PAGE_IS_THE_FILES);
    }
    return copied;
}

static char *map(Handle *self, char *at, u64 offset, u64 length, bool is_private) {
    if (self->alias_fd < 0 && (self->state || (self->alias_fd = os_reopen(self->s.fd)) < 0))
        return NULL;
    int flags = (is_private ? MAP_PRIVATE : MAP_SHARED) | (at ? MAP_FIXED : 0) | MAP_NORESERVE;
    char *start = mmap(at, length, PROT_READ | PROT_WRITE, flags, self->alias_fd, (off_t)offset);
    return start == MAP_FAILED ? NULL : start;
}

/* A process that has used up vm.max_map_count may not even replace a mapping. So one is kept, to be given up then. */
static void *spare_mapping = MAP_FAILED;

static void keep_a_spare_mapping(void) {
    if (spare_mapping == MAP_FAILED)
        spare_mapping = mmap(NULL, os_page(), PROT_NONE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

/* If the system refuses, it may have removed the old mapping already, so that is made again. */
bool alias_make_private(Handle *self, char *start, u64 offset, u64 length) {
    if (map(self, start, offset, length, true))
        return true;
    if (spare_mapping != MAP_FAILED)
        munmap(spare_mapping, os_page());
    spare_mapping = MAP_FAILED;
    bool is_private = map(self, start, offset, length, true);
    if (!is_private)
        map(self, start, offset, length, false);
    keep_a_spare_mapping();
    return is_private;
}

char *alias_map_private_alone(Handle *self, u64 offset, u64 length) {
    char *start = mapped_alone < MOST_ALONE ? map(self, NULL, offset, length, true) : NULL;
    mapped_alone += start != NULL;
    return start;
}

/* From Linux 5.13 the page tables can move out of the handle's own mapping, which saves a fault for each page. */
char *alias_map_shared_alone(Handle *self, u64 offset, u64 length, bool *is_moved) {
    if (mapped_alone >= MOST_ALONE)
        return NULL;
    char *start = mremap(AT(&self->s, offset), length, length, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, NULL);
    if (!(*is_moved = start != MAP_FAILED))
        start = map(self, NULL, offset, length, false);
    mapped_alone += start != NULL;
    return start;
}

/* A move that fails may have removed the mapping at its target, so that is made again. */
void alias_move_back(Handle *self, char *start, u64 offset, u64 length) {
    char *own = AT(&self->s, offset);
    if (mremap(start, length, length, MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, own) != own)
        map(self, own, offset, length, false);
}

void alias_unmap_alone(char *start, u64 length) {
    munmap(start, length);
    mapped_alone--;
}

static void unuse(Alias *alias) {
    if (--alias->users)
        return;
    if (alias->start)
        munmap(alias->start, alias->length);
    if (alias->taken && !--private_aliases)
        pagemap_close();
    free(alias->taken);
    free(alias);
}

/* Whether a private mapping counts whole against a limit, so that a shared alias might not be made private in time. */
static bool are_private_mappings_charged(void) {
    static char overcommit;
    if (!overcommit) {
        int fd = open("/proc/sys/vm/overcommit_memory", O_RDONLY | O_CLOEXEC);
        if (read(fd, &overcommit, 1) != 1)
            overcommit = '0';
        if (fd >= 0)
            close(fd);
    }
    struct rlimit data;
    return overcommit == '2' || (!getrlimit(RLIMIT_DATA, &data) && data.rlim_cur != RLIM_INFINITY);
}

/* It leaves room for the file to grow. */
static Alias *alias_new(Handle *self, bool is_private) {
    keep_a_spare_mapping();
    Alias *alias = spare_mapping == MAP_FAILED || are_private_mappings_charged() ? NULL : calloc(1, sizeof *alias);
    if (!alias)
        return NULL;
    alias->users = 1;
    alias->length = MIN(round_up(2 * LOAD(self->s.h->extent), SHORTEST_ALIAS), self->s.range);
    alias->taken = is_private ? calloc(alias->length / os_page() / 64 + 1, sizeof(u64)) : NULL;
    private_aliases += alias->taken != NULL;
    if ((is_private && !alias->taken) || !(alias->start = map(self, NULL, 0, alias->length, is_private))) {
        unuse(alias);
        return NULL;
    }
    madvise(alias->start, alias->length, MADV_DONTDUMP);
    return alias;
}

static void retire(Handle *self, Alias **slot) {
    Alias *alias = *slot;
    if (!alias)
        return;
    *slot = NULL;
    alias->is_retired = true;
    if (!alias->taken && alias->users > 1) {
        alias_make_private(self, alias->start, 0, alias->length);
        madvise(alias->start, alias->length, MADV_DONTDUMP);
    }
    unuse(alias);
}

char *alias_take_shared(Handle *self, u64 offset, u64 length, Alias **alias) {
    if (self->shared_alias && offset + length > self->shared_alias->length)
        retire(self, &self->shared_alias);
    if (!self->shared_alias && !(self->shared_alias = alias_new(self, false)))
        return NULL;
    (*alias = self->shared_alias)->users++;
    return (*alias)->start + offset;
}

/* The bits of one word of `taken` that stand for the pages from `first` up to `end`. */
static u64 bits_of(u64 word, u64 first, u64 end) {
    u64 from_first = word == first / 64 ? UINT64_MAX << first % 64 : UINT64_MAX;
    return word == (end - 1) / 64 ? from_first & UINT64_MAX >> (63 - (end - 1) % 64) : from_first;
}

static bool is_taken(const Alias *alias, u64 first, u64 end) {
    for (u64 word = first / 64; word * 64 < end; word++)
        if (alias->taken[word] & bits_of(word, first, end))
            return true;
    return false;
}

static void flip_taken(Alias *alias, u64 first, u64 end) {
    for (u64 word = first / 64; word * 64 < end; word++)
        alias->taken[word] ^= bits_of(word, first, end);
}

/* mlockall copies every page of a private mapping, from its first on, after which it shows old elements. */
static bool shows_new_stores(Handle *self, const Alias *alias) {
    u64 before = atomic_fetch_add(&self->s.h->canary, 1);
    return LOAD(((Header *)alias->start)->canary) > before;
}

char *alias_take_private(Handle *self, u64 offset, u64 length, Alias **alias) {
    static bool is_memory_locked;
    u64 first = offset / os_page(), end = first + length / os_page();
    for (unsigned i = 0; i < PRIVATE_ALIASES && !is_memory_locked && has_pagemap(); i++) {
        Alias **slot = &self->private_aliases[i];
        if (*slot && offset + length > (*slot)->length)
            retire(self, slot);
        if (!*slot && !(*slot = alias_new(self, true)))
            break;
        if (is_taken(*slot, first, end))
            continue;
        if ((is_memory_locked = !shows_new_stores(self, *slot))) {
            retire(self, slot);
            break;
        }
        flip_taken(*slot, first, end);
        (*alias = *slot)->users++;
        return (*alias)->start + offset;
    }
    *alias = NULL;
    return alias_map_private_alone(self, offset, length);
}

static bool give_back_private(Alias *alias, char *start, u64 length, u64 faults_before) {
    u64 first = (u64)(start - alias->start) / os_page(), pages = length / os_page();
    u64 copied = has_faulted_since(faults_before) ? copied_pages(start, pages) : 0;
    if (!copied || !madvise(start, length, MADV_DONTNEED)) /* otherwise they stay taken, and are never used again */
        flip_taken(alias, first, first + pages);
    return copied > pages / 8;
}

bool alias_give_back(Alias *alias, char *start, u64 length, u64 faults_before) {
    if (!alias) {
        alias_unmap_alone(start, length);
        return false;
    }
    bool was_written = false;
    u64 inner = round_up((u64)start, os_page()), inner_end = ((u64)start + length) & ~(os_page() - 1);
    if (!alias->is_retired && alias->taken)
        was_written = give_back_private(alias, start, length, faults_before);
    else if (alias->is_retired && alias->users > 1 && inner < inner_end) /* other arrays may have its outer pages */
        madvise((void *)inner, inner_end - inner, MADV_DONTNEED);
    unuse(alias);
    return was_written;
}

void aliases_before_fork(Handle *self) {
    if (self->shared_alias && self->shared_alias->users > 1)
        retire(self, &self->shared_alias);
}

void aliases_close(Handle *self) {
    retire(self, &self->shared_alias);
    for (unsigned i = 0; i < PRIVATE_ALIASES; i++)
        retire(self, &self->private_aliases[i]);
    if (self->alias_fd >= 0)
        close(self->alias_fd);
    self->alias_fd = -1;
}
