/* A handle's mapping, descriptor and slot. They outlast `detach` for as long as a view or a call needs them. */
#include "binding.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

Handle *joined_handles;

static bool share(Handle *self, const Mapping *wanted) {
    for (const Handle *other = joined_handles; other; other = other->next)
        if (!memcmp(other->mapping, wanted, offsetof(Mapping, handles))) {
            (self->mapping = other->mapping)->handles++;
            self->s.h = other->s.h;
            return true;
        }
    return false;
}

static bool map(Handle *self, int fd, const Mapping *wanted) {
    if (!(self->mapping = malloc(sizeof(Mapping))))
        return false;
    *self->mapping = *wanted;
    void *address = mmap(NULL, self->s.range, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
    if (address == MAP_FAILED)
        return false;
    madvise(address, self->s.range, MADV_DONTDUMP); /* a core dump would read, and so allocate, every page */
    self->s.h = address;
    return true;
}

bool mapping_open(Handle *self, int fd, bool whole) {
    Segment *s = &self->s;
    Identity identity;
    struct stat file;
    if (pread(fd, &identity, sizeof identity, 0) != sizeof identity || fstat(fd, &file))
        return false;
    s->range = whole ? identity.range : (u64)file.st_size;
    Mapping wanted = {file.st_dev, file.st_ino, identity.checksum, .handles = 1};
    if (!(whole && share(self, &wanted)) && !map(self, fd, &wanted))
        return false;
    segment_open(s);
    return (s->fd = os_reopen(fd)) >= 0;
}

void mapping_enrol(Handle *self) {
    if ((self->next = joined_handles))
        joined_handles->prev = self;
    joined_handles = self;
}

static void forget(Handle *self) {
    if (self->prev || joined_handles == self)
        *(self->prev ? &self->prev->next : &joined_handles) = self->next;
    if (self->next)
        self->next->prev = self->prev;
    self->next = self->prev = NULL;
}

void mapping_close(Handle *self) {
    Segment *s = &self->s;
    forget(self);
    if (s->me)
        peer_leave(s);
    if (self->mapping && !--self->mapping->handles) {
        if (s->h)
            munmap(s->h, s->range);
        free(self->mapping);
    }
    if (s->fd >= 0)
        close(s->fd);
    self->mapping = NULL;
    s->h = NULL;
    s->fd = -1;
}

/* It closes and never unlocks, since descendants share the lock. */
void mapping_stop_borrowing(Handle *self) {
    if (!self->borrowed && self->lending_fd >= 0) {
        close(self->lending_fd);
        self->lending_fd = -1;
    }
}

void mapping_unuse(Handle *self) {
    if (!--self->users && self->state == ST_DETACHED)
        mapping_close(self);
}
