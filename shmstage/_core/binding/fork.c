/* Forks. Before one, the parent takes a slot for the child, and a ticket for each of its own views. It does so through
 * a new descriptor, which only the child keeps open. So the child's views are safe from its first instruction, and are
 * released when it dies. A view that cannot be given a ticket is pinned: its record is never freed. */
#include "binding.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

static _Thread_local bool prepared; /* this thread's fork has slots for its child */

/* It sleeps with the GIL held, so that no other thread changes the list of holds. */
static bool lock_soon(Handle *self) {
    for (u64 end = os_now() + 100 * MILLISECOND; !visit_if_free(self); os_sleep(100 * MICROSECOND))
        if (os_now() > end)
            return false;
    return true;
}

static void share_views(Handle *self) {
    Segment *s = &self->s;
    bool asked = false, locked = false;
    for (Hold *hold = self->holds; hold; hold = hold->next) {
        hold->child_ticket = NULL;
        if (!hold->record || !hold->ticket)
            continue;
        locked = asked ? locked : self->child && lock_soon(self);
        asked = true;
        if (!locked || ticket_ensure(s)) {
            ticket_decide(s, hold->ticket, FATE_PINNED);
            continue;
        }
        hold->child_ticket = ticket_new(s, TICKET_VIEW, OFFSET(s, hold->record));
        SET(s, hold->child_ticket->owner, self->child);
        ADD(s, hold->record->holders, ONE_HOLDER);
        journal_commit(s);
    }
    if (locked)
        lock_release(s);
}

static void before_fork(void) {
    /* A fork without the GIL is made by some C library, and its child runs no Python. */
    prepared = Py_IsInitialized() && PyGILState_Check();
    for (Handle *self = prepared ? joined_handles : NULL; self; self = self->next) {
        if (self->s.me) /* otherwise a parent that does nothing but fork would pile up its dead children's tickets */
            sweep(self, true);
        self->child_fd = os_reopen(self->s.fd);
        self->child = self->child_fd < 0 ? 0 : peer_take_slot(&self->s, self->child_fd);
        if (self->child && !self->state)
            os_lock_byte(self->child_fd, BYTE_ATTACHED, F_RDLCK);
        share_views(self);
    }
}

static void in_parent(void) {
    for (Handle *self = prepared ? joined_handles : NULL; self; self = self->next)
        if (self->child_fd >= 0)
            close(self->child_fd);
}

static void become_child(Handle *self) {
    Segment *s = &self->s;
    bool has_slot = prepared && self->child;
    for (Hold *hold = prepared ? self->holds : NULL; hold; hold = hold->next) {
        hold->ticket = hold->child_ticket;
        hold->is_open = false;
    }
    if (has_slot) {
        dup3(self->child_fd, s->fd, O_CLOEXEC);
        peer_adopt(s, self->child);
    } else {
        close(s->fd);
        s->fd = -1;
        s->me = 0;
        self->state = self->state ? self->state : ST_NO_SLOT;
    }
    if (prepared && self->child_fd >= 0)
        close(self->child_fd);
}

static void in_child(void) {
    for (Handle *self = joined_handles; self; self = self->next)
        become_child(self);
}

bool fork_watch(void) { return pthread_atfork(before_fork, in_parent, in_child) == 0 || PyErr_NoMemory(); }
