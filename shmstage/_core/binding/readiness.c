/* Whether a read would block. With a Waiter, the asker joins the wait queue as a watcher, and is woken when that
 * changes. */
#include "binding.h"

static Status ask(Segment *s, Call *call, void *subscription) {
    Want want = {TICKET_WATCHER, WANT_PEEK | WANT_ANY, .elements = 1};
    if (subscription) {
        Status status = subscription_state(subscription);
        if (status)
            return status;
        want = subscription_want(s, ((Hold *)subscription)->ticket);
    }
    return wait_queue_ask(s, call, &want);
}

/* (subscription or None, patience). A read that would raise would not block. */
METHOD(is_readable) {
    Wait own, *w = call_begin(self, &own, args[1]);
    if (!w)
        return NULL;
    Status status = call_drive(self, w, ask, args[0] == Py_None ? NULL : args[0]);
    if (status != ST_WAIT)
        call_withdraw(self, w);
    bool would_block = status == ST_WAIT || status == ST_TIMEOUT || status == ST_LOCK_TIMEOUT;
    return call_end(self, w, ST_OK, status == ST_RAISED ? NULL : PyBool_FromLong(!would_block));
}
