/* Forks. Before one, the parent takes a slot for the child, and a ticket for each of its own views. It does so through
 * a new descriptor, which only the child keeps open. So the child's views are safe from its first instruction, and are
 * released when it dies. A view that cannot be given a ticket is pinned, and lent: its record stays until every
 * descendant that has borrowed it has closed a second descriptor. Without a descriptor for that, it stays for good.
 * The arrays of those views are made private, so neither side sees what the other writes to them. */
#include "binding.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

static _Thread_local bool prepared; /* this thread's fork has slots for its child */

static bool begin_lending(Handle *self) {
    if (self->lending_fd < 0)
        self->lending_fd = os_reopen(self->s.fd);
    return self->lending_fd >= 0 && !os_lock_byte(self->lending_fd, LENDING_BYTE(self->s.me), F_RDLCK);
}

/* It keeps the GIL while it waits for the lock, so that no other thread changes the list of holds. */
static void share_views(Handle *self) {
    Segment *s = &self->s;
    bool asked = false, locked = false, lending = false;
    for (Hold *hold = self->holds; hold; hold = hold->next) {
        hold->child_ticket = NULL;
        hold->is_shared = true; /* for the arrays that a call in progress is yet to make */
        if (!hold->record || !hold->ticket)
            continue;
        locked = asked ? locked : self->child && lock_soon(self, 100 * MILLISECOND);
        asked = true;
        if (!locked || ticket_ensure(s)) {
            lending = lending || begin_lending(self);
            ticket_pin(hold->ticket, lending);
            continue;
        }
        hold->child_ticket = ticket_new(s, TICKET_PEEK, OFFSET(s, hold->record));
        SET(s, hold->child_ticket->owner, self->child);
        ADD(s, hold->record->holders, ticket_holders(hold->child_ticket));
        journal_commit(s);
    }
    if (locked)
        lock_release(s);
}

#if PY_VERSION_HEX < 0x030D0000 /* this function has a private name before Python 3.13 */
#define PyThreadState_GetUnchecked _PyThreadState_UncheckedGet
#endif

/* PyGILState_Check would do, but it always says yes once a subinterpreter has been made. */
static bool has_gil(void) {
    const PyThreadState *own = Py_IsInitialized() ? PyGILState_GetThisThreadState() : NULL;
    return own && own == PyThreadState_GetUnchecked();
}

static void before_fork(void) {
    prepared = has_gil(); /* a fork without the GIL is made by some C library, and its child runs no Python */
    static u64 forks;     /* which the GIL guards */
    if (prepared)
        forks++;
    for (Handle *self = prepared ? joined_handles : NULL; self; self = self->next) {
        /* Otherwise a parent that does nothing but fork would pile up its dead children's tickets. */
        if (self->s.me && sweep(self, true) && usable(self))
            reclaim_if_deserted(self, true);
        self->child_fd = os_reopen(self->s.fd);
        self->child_state = self->child_fd < 0 && errno == EACCES ? ST_NO_ACCESS : ST_NO_SLOT;
        bool may_have_slot = self->child_fd >= 0 && self->mapping->full_at != forks; /* finding none is slow */
        self->child = may_have_slot ? peer_take_slot(&self->s, self->child_fd) : 0;
        if (may_have_slot && !self->child)
            self->mapping->full_at = forks;
        if (self->child && !self->state)
            os_lock_byte(self->child_fd, BYTE_ATTACHED, F_RDLCK);
        if (self->child && !self->state && self->is_in_run)
            os_lock_byte(self->child_fd, BYTE_IN_RUN, F_RDLCK);
        share_views(self);
        aliases_before_fork(self);
    }
}

static void in_parent(void) {
    for (Handle *self = prepared ? joined_handles : NULL; self; self = self->next) {
        if (self->child_fd >= 0)
            close(self->child_fd);
        mapping_stop_borrowing(self);
    }
}

static void become_child(Handle *self) {
    Segment *s = &self->s;
    bool has_slot = prepared && self->child;
    if (prepared)
        reservations_disconnect(self);
    for (Hold *hold = prepared ? self->holds : NULL; hold; hold = hold->next) {
        if (hold->record && hold->ticket && !hold->child_ticket) {
            hold->is_borrowed = true;
            self->borrowed++;
        }
        hold->ticket = hold->child_ticket;
        hold->is_open = false;
    }
    self->leased = 0;
    if (has_slot) {
        dup3(self->child_fd, s->fd, O_CLOEXEC);
        peer_adopt(s, self->child);
        peer_of(s, s->me)->detached = self->state == ST_DETACHED;
    } else {
        close(s->fd);
        s->fd = -1;
        s->me = 0;
        self->state = self->state ? self->state : prepared ? self->child_state : ST_NO_SLOT;
    }
    if (prepared && self->child_fd >= 0)
        close(self->child_fd);
}

static void in_child(void) {
    byte_locks_disown();
    aliases_after_fork();
    for (Handle *self = joined_handles; self; self = self->next)
        become_child(self);
}

bool fork_watch(void) { return pthread_atfork(before_fork, in_parent, in_child) == 0 || PyErr_NoMemory(); }
