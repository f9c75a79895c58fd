/* `_core.Subscription`: a reader's position in a broadcast. It ends when it is dropped, or its handle detaches. */
#include "binding.h"

#include <structmember.h>

typedef struct {
    Hold *subscription;
    bool latest;
    u64 depth;
} Beginning;

static Status begin(Segment *s, Call *call, void *argument) {
    Beginning *beginning = argument;
    return subscription_begin(s, beginning->latest, beginning->depth, &beginning->subscription->ticket);
}

/* (latest, depth or 0, patience) */
METHOD(subscribe) {
    if (self->state)
        return raise_status(self, self->state, NULL);
    u64 depth = PyLong_AsUnsignedLongLong(args[1]);
    if (depth && !(self->s.extension->features & FEATURE_DEPTH))
        return raise_too_old(self, "subscribe(depth=)");
    Hold *subscription = hold_new(self, &SubscriptionType);
    if (!subscription)
        return NULL;
    if (self->s.extension->subscriptions_met < self->s.extension->awaited_subscriptions)
        peer_sweep(&self->s); /* so that one which has only just died does not count */
    PyObject *done = call_simply(self, args[2], begin, &(Beginning){subscription, args[0] == Py_True, depth});
    if (!done)
        Py_CLEAR(subscription);
    Py_XDECREF(done);
    return (PyObject *)subscription;
}

Status subscription_state(const Hold *subscription) {
    return subscription->ticket                                ? ST_OK
           : subscription->owner == subscription->handle->s.me ? ST_UNSUBSCRIBED
                                                               : ST_INHERITED;
}

static void end(Hold *subscription) {
    Ticket *t = subscription->ticket;
    subscription->ticket = NULL;
    if (t)
        let_go(subscription->handle, t);
}

void subscriptions_end(Handle *self) {
    for (Hold *hold = self->s.storage->is_broadcast ? self->holds : NULL; hold; hold = hold->next)
        if (Py_IS_TYPE(hold, &SubscriptionType))
            end(hold);
}

static PyObject *end_method(Hold *subscription, PyObject *unused) {
    end(subscription);
    Py_RETURN_NONE;
}

PyTypeObject SubscriptionType = {
    HOLD_TYPE("Subscription"),
    .tp_methods = (PyMethodDef[]){{"end", (PyCFunction)end_method, METH_NOARGS, NULL}, {0}},
    .tp_members = (PyMemberDef[]){{"missed", T_ULONG, offsetof(Hold, missed), READONLY, NULL}, {0}},
};
