/* A handle's mapping, descriptor and slot. They outlast `detach` for as long as a view or a call needs them. */
#include "binding.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

Handle *joined_handles;

bool mapping_open(Handle *self, int fd, bool whole) {
    Segment *s = &self->s;
    Identity identity;
    struct stat file;
    if (pread(fd, &identity, sizeof identity, 0) != sizeof identity || fstat(fd, &file))
        return false;
    s->range = whole ? identity.range : (u64)file.st_size;
    void *address = mmap(NULL, s->range, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
    if (address == MAP_FAILED)
        return false;
    s->h = address;
    madvise(s->h, s->range, MADV_DONTDUMP); /* a core dump would read, and so allocate, every page */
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
    if (s->h)
        munmap(s->h, s->range);
    if (s->fd >= 0)
        close(s->fd);
    s->h = NULL;
    s->fd = -1;
}

void mapping_unuse(Handle *self) {
    if (!--self->users && self->state == ST_DETACHED)
        mapping_close(self);
}
