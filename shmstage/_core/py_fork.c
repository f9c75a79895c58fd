/* Forks. Before one, the parent takes a slot for the child, and a ticket for each live view, on a
 * descriptor that it closes afterwards. So they last exactly as long as the child, from its first
 * instruction. Views that cannot be given a ticket are pinned for good. */
#include "binding.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

static Handle *handles;
static _Thread_local bool prepared;

void fork_enrol(Handle *self) {
    if ((self->next = handles))
        handles->prev = self;
    handles = self;
}

void fork_forget(Handle *self) {
    if (self->prev || handles == self)
        *(self->prev ? &self->prev->next : &handles) = self->next;
    if (self->next)
        self->next->prev = self->prev;
    self->next = self->prev = NULL;
}

/* The GIL stays held, or the list of views would change. */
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
        ADD(s, hold->record->holders, 1);
        journal_commit(s);
    }
    if (locked)
        lock_release(s);
}

static void before_fork(void) {
    /* Without the GIL it is a library's fork, whose child runs no Python. */
    prepared = Py_IsInitialized() && PyGILState_Check();
    for (Handle *self = prepared ? handles : NULL; self; self = self->next) {
        if (self->s.me) /* or a parent that only forks would pile up its dead children's tickets */
            sweep(self, true);
        self->child_fd = os_reopen(self->s.fd);
        self->child = self->child_fd < 0 ? 0 : peer_claim(&self->s, self->child_fd);
        if (self->child && !self->state)
            os_lock_byte(self->child_fd, BYTE_ATTACHED, F_RDLCK);
        share_views(self);
    }
}

static void in_parent(void) {
    for (Handle *self = prepared ? handles : NULL; self; self = self->next)
        if (self->child_fd >= 0)
            close(self->child_fd);
}

static void become_child(Handle *self) {
    Segment *s = &self->s;
    bool has_slot = prepared && self->child;
    for (Hold *hold = prepared ? self->holds : NULL; hold; hold = hold->next) {
        hold->ticket = hold->child_ticket;
        hold->reserving = false;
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
    for (Handle *self = handles; self; self = self->next)
        become_child(self);
}

bool fork_watch(void) { return pthread_atfork(before_fork, in_parent, in_child) == 0 || PyErr_NoMemory(); }
