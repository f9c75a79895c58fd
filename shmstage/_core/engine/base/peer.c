/* Peer slots. A peer is alive exactly while the byte named by its owner id is locked, which the
 * kernel undoes at death. The byte is locked before the id is published, and ids never repeat. */
#include "base.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

static u64 take_free_slot(Segment *s, int fd) {
    for (u64 slot = 0; slot < PEER_LIMIT; slot++) {
        Peer *peer = &s->h->peers[slot];
        u64 old = LOAD(peer->owner);
        u64 owner = (old / PEER_GENERATION + 1) * PEER_GENERATION | PEER_LIVE | slot;
        if (old & PEER_LIVE || os_lock_byte(fd, owner, F_WRLCK) != 0)
            continue;
        for (u64 seen = LOAD(s->h->peers_used); seen <= slot;)
            if (atomic_compare_exchange_weak(&s->h->peers_used, &seen, slot + 1))
                break;
        CRASH_POINT();
        if (atomic_compare_exchange_strong(&peer->owner, &old, owner)) {
            peer->pid = peer->has_missed = peer->is_active = 0;
            return owner;
        }
        os_lock_byte(fd, owner, F_UNLCK);
    }
    return 0;
}

u64 peer_take_slot(Segment *s, int fd) {
    u64 owner = take_free_slot(s, fd);
    if (owner)
        return owner;
    peer_sweep(s);
    return take_free_slot(s, fd);
}

void peer_adopt(Segment *s, u64 owner) {
    struct stat pid_namespace = {0}, time_namespace = {0};
    stat("/proc/self/ns/time", &time_namespace);
    s->clock = time_namespace.st_ino;
    stat("/proc/self/ns/pid", &pid_namespace);
    Peer *peer = peer_of(s, owner);
    peer->detached = 0;
    peer->pid_namespace = (uint32_t)pid_namespace.st_ino;
    peer->pid = (uint32_t)getpid();
    s->me = owner;
    s->journal = &s->h->journals[owner % JOURNALS];
    CRASH_POINT();
}

void peer_leave(Segment *s) {
    if (s->lender) /* whoever cleans up next watches for its children in our place */
        atomic_exchange(&s->h->needs_cleanup, 1);
    STORE(peer_of(s, s->me)->owner, s->me & ~(u64)PEER_LIVE);
    s->me = 0;
}

bool peer_is_alive(const Segment *s, u64 owner) {
    return owner == s->me || (LOAD(peer_of(s, owner)->owner) == owner && os_byte_is_locked(s->fd, owner));
}

bool peer_has_company(const Segment *s, bool detached) {
    for (const Peer *peer = s->h->peers; peer < s->h->peers + MIN(LOAD(s->h->peers_used), PEER_LIMIT); peer++) {
        u64 owner = LOAD(peer->owner);
        if (owner & PEER_LIVE && owner != s->me && !peer->detached == !detached && peer_is_alive(s, owner))
            return true;
    }
    return false;
}

/* If we are killed between freeing a slot and setting `needs_cleanup`, the peer that then frees our own slot sets it.
 */
void peer_sweep(Segment *s) {
    u64 used = MIN(LOAD(s->h->peers_used), PEER_LIMIT);
    for (Peer *peer = s->h->peers; peer < s->h->peers + used; peer++) {
        u64 owner = LOAD(peer->owner);
        if (owner & PEER_LIVE && !peer_is_alive(s, owner)) {
            bool has_died = peer->is_active && !peer->detached;
            if (atomic_compare_exchange_strong(&peer->owner, &owner, owner & ~(u64)PEER_LIVE) && has_died)
                atomic_fetch_add(&s->h->peers_died, 1);
            CRASH_POINT();
            STORE(s->h->peer_left_at, os_now());
            atomic_exchange(&s->h->needs_cleanup, 1);
        }
    }
}
