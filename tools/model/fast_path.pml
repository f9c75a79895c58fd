/* The fast path's protocol (engine/delivery/fast_path.c and gate.c, engine/lock.c), for Spin. `check` runs it.
 *
 * Writers and readers take the fast path or the lock, as they please. They sleep and wake, and one may be killed at any
 * step. Stores wait in a buffer and leave it in any order, but a releasing one waits for all before it, as on aarch64.
 * Loads are not reordered. The ledger changes in one step, as the journal makes it seem to. It has no memory_limit.
 * With LEASES, a reader may also lease and then acknowledge. The lease of a dead reader is checked and dropped, as
 * putting it back is the work of a critical section alone. */

#define PROCESSES (WRITERS + READERS)
#define PUT 0
#define GET 1
#define SIDE_OF(p) ((p) >= WRITERS)
#define CELLS 2 /* of the ring and of the free list */
#define RECORDS (4 + LEASES * READERS)

/* ---- Shared memory, and each process's stores that have not reached it ---- */

#define LOCK 0
#define SIDE_LOCK(side) (1 + (side))
#define ELEMENTS(side) (3 + (side))
#define SEEN(side) (5 + (side))
#define TERMS(side) (7 + (side))
#define RING(serial) (9 + (serial) % CELLS)
#define FREE_LIST(position) (11 + (position) % CELLS)
#define ACKED 13 /* a ticket, numbered from 1 */
#define LEASED_RECORD 14
#define LEASED_AT 15
#define TICKET_RECORD(ticket) (15 + (ticket))
#define TICKET_OWNER(ticket) (17 + (ticket))
#define PAYLOAD(record) (20 + (record))
#define WORDS 26

#define SHUT 0
#define PAUSED 1
#define FREE 2
#define OWNER(p) (3 + (p))
#define NOBODY OWNER(PROCESSES)
#define IS_DEAD(owner) ((owner) == NOBODY || ((owner) == OWNER(victim) && has_died))

/* A side's four terms are packed into one word. */
#define PACK(wait, fallback, serial, spare) (((wait) + 8) | ((fallback) + 8) << 4 | (serial) << 8 | ((spare) + 8) % CELLS << 12)
#define LEAD_TO_WAIT ((READ(TERMS(side)) & 15) - 8)
#define LEAD_TO_FALLBACK ((READ(TERMS(side)) >> 4 & 15) - 8)
#define FIRST_SERIAL (READ(TERMS(side)) >> 8 & 15)
#define FIRST_SPARE (READ(TERMS(side)) >> 12)

short memory[WORDS];
short buffer[PROCESSES * WORDS]; /* a value plus one, or 0 */
byte buffered[PROCESSES];

#define PENDING(word) buffer[me * WORDS + (word)]
#define READ(word) (PENDING(word) -> PENDING(word) - 1 : memory[word])
#define STORE(word, value) buffered[me] = buffered[me] + !PENDING(word); PENDING(word) = (value) + 1
/* The guard of a releasing store. With -DWITHOUT=that fence, it is a plain one. */
#define RELEASES(fence) (!buffered[me] || WITHOUT == fence)
#define COMMIT_FENCE 1
#define LEAVE_FENCE 2
#define RESUME_FENCE 3
#define UNLOCK_FENCE 4
#define SHUTTING 5  /* of a side for which others wait */
#define TAKE_OVER 6 /* of a side from the dead */
#define FINISHING 7 /* of a lease whose reader died just after its commit */
#define RESETTING 8 /* of LEASED_AT by an acknowledgement */

/* ---- The ledger, and the wait queue ---- */

byte count, total_in, spares, oldest_spare, counted[2];
byte in_use;        /* a bit for each record */
byte tickets;       /* likewise */
byte waiting[2];    /* by side: how many are in the wait queue */
bool is_queued[PROCESSES], woken[PROCESSES];
#define SUPPLY(which) ((which) == PUT -> CAPACITY - count : count)

/* ---- What really happened. An element's payload is its serial plus one. ---- */

byte puts, gets;
byte leased[PROCESSES]; /* the payload that each has leased and not acknowledged, or 0 */
byte victim = 9;
bool has_died, is_asleep[PROCESSES], is_done[PROCESSES];

inline witness() {
    if
    :: side == PUT -> assert(value == puts + 1 && puts - gets < CAPACITY); puts++; left--
    :: else -> assert(value == gets + 1 && gets < puts); gets++; leased[me] = (ticket -> value : 0)
    fi
}

inline enter() {
    d_step { !PENDING(SIDE_LOCK(side)) && memory[SIDE_LOCK(side)] == FREE; memory[SIDE_LOCK(side)] = OWNER(me) }
}

inline try_to_acknowledge() {
    enter();
    if
    :: d_step { !READ(ACKED); STORE(LEASED_AT, (WITHOUT == RESETTING -> READ(LEASED_AT) : 0)) }
        d_step {
            !buffered[me];
            assert(READ(PAYLOAD(READ(TICKET_RECORD(ticket)))) == leased[me]);
            STORE(ACKED, ticket);
            leased[me] = 0;
            ticket = 0;
            served = true
        }
    :: READ(ACKED)
    fi;
    d_step { RELEASES(LEAVE_FENCE); STORE(SIDE_LOCK(side), FREE) }
}

inline try_fast_path() {
    enter();
    d_step {
        made = READ(ELEMENTS(side));
        if
        :: made - READ(SEEN(side)) >= LEAD_TO_WAIT || made - READ(SEEN(side)) >= LEAD_TO_FALLBACK ->
            STORE(SEEN(side), READ(ELEMENTS(1 - side)))
        :: else
        fi;
        served = made - READ(SEEN(side)) < LEAD_TO_WAIT && made - READ(SEEN(side)) < LEAD_TO_FALLBACK &&
                 (!is_lease || READ(ACKED));
        ticket = (is_lease && served -> READ(ACKED) : 0)
    }
    if
    :: served ->
        d_step {
            if
            :: side == PUT ->
                record = READ(FREE_LIST(FIRST_SPARE + made));
                value = FIRST_SERIAL + made + 1;
                STORE(PAYLOAD(record), value);
                STORE(RING(FIRST_SERIAL + made), record)
            :: else ->
                record = READ(RING(FIRST_SERIAL + made));
                value = READ(PAYLOAD(record));
                STORE(FREE_LIST(FIRST_SPARE + made), (ticket -> READ(TICKET_RECORD(ticket)) : record))
            fi;
            if
            :: ticket -> STORE(LEASED_RECORD, record)
            :: else -> record = 0
            fi
        }
        if
        :: d_step { ticket && !buffered[me]; STORE(LEASED_AT, made + 1) }
        :: !ticket
        fi;
        d_step {
            RELEASES(COMMIT_FENCE);
            STORE(ELEMENTS(side), made + 1);
            witness();
            /* It has left the waiters of its side their share. */
            assert((side == PUT -> CAPACITY - puts + gets : puts - gets) >= waiting[side]);
            value = 0
        }
        if
        :: d_step { ticket; STORE(TICKET_RECORD(ticket), record); record = 0 }
            d_step { STORE(TICKET_OWNER(ticket), me) }
            d_step { !buffered[me]; STORE(ACKED, 0) }
        :: !ticket
        fi
    :: else
    fi;
    d_step { RELEASES(LEAVE_FENCE); STORE(SIDE_LOCK(side), FREE); made = 0 }
}

#define STATE(which) memory[SIDE_LOCK(which)]
#define IS_VACANT(which) (STATE(which) <= FREE || (IS_DEAD(STATE(which)) && WITHOUT != TAKE_OVER))
inline pause(which) {
    if
    :: d_step { !PENDING(SIDE_LOCK(which)) && IS_VACANT(which); STATE(which) = (STATE(which) == SHUT -> SHUT : PAUSED) }
    :: d_step { !IS_VACANT(which); gave_up = true }
    fi
}

inline count_fast_path() {
    count = count + (READ(ELEMENTS(PUT)) - counted[PUT]) - (READ(ELEMENTS(GET)) - counted[GET]);
    spares = spares - (READ(ELEMENTS(PUT)) - counted[PUT]) + (READ(ELEMENTS(GET)) - counted[GET]);
    total_in = total_in + READ(ELEMENTS(PUT)) - counted[PUT];
    oldest_spare = (oldest_spare + READ(ELEMENTS(PUT)) - counted[PUT]) % CELLS;
    counted[PUT] = READ(ELEMENTS(PUT));
    counted[GET] = READ(ELEMENTS(GET));
    assert(count == puts - gets && spares <= CELLS)
}

inline release(which) {
    in_use = in_use & ~(1 << READ(TICKET_RECORD(which)));
    tickets = tickets & ~(1 << which)
}

/* Afterwards each ticket is a live reader's lease, and holds what that reader was given. */
inline settle_leases() {
    if
    :: READ(ACKED) && READ(LEASED_AT) && READ(LEASED_AT) == READ(ELEMENTS(GET)) && WITHOUT != FINISHING ->
        assert(has_died);
        STORE(TICKET_RECORD(READ(ACKED)), READ(LEASED_RECORD));
        STORE(TICKET_OWNER(READ(ACKED)), victim);
        STORE(ACKED, 0)
    :: else
    fi;
    if
    :: READ(ACKED) -> value = READ(ACKED); release(value); STORE(ACKED, 0)
    :: else
    fi;
    for (other : 1 .. READERS) {
        if
        :: tickets >> other & 1 ->
            value = READ(TICKET_OWNER(other));
            assert(leased[value] && leased[value] == READ(PAYLOAD(READ(TICKET_RECORD(other)))));
            if
            :: has_died && value == victim -> leased[victim] = 0; release(other)
            :: else
            fi
        :: else
        fi
    }
    assert(!has_died || !leased[victim]);
    other = 0;
    value = 0
}

#define SET_QUEUED(p, has) waiting[SIDE_OF(p)] = waiting[SIDE_OF(p)] - is_queued[p] + (has); is_queued[p] = (has); woken[p] = false

inline put_or_get() {
    if
    :: side == PUT && spares ->
        record = READ(FREE_LIST(oldest_spare));
        oldest_spare = (oldest_spare + 1) % CELLS;
        spares--
    :: side == PUT && !spares ->
        do
        :: in_use >> record & 1 -> record++
        :: else -> break
        od;
        in_use = in_use | 1 << record
    :: else
    fi;
    if
    :: side == PUT ->
        value = total_in + 1;
        STORE(PAYLOAD(record), value);
        STORE(RING(total_in), record);
        total_in++;
        count++
    :: else ->
        record = READ(RING(total_in - count));
        value = READ(PAYLOAD(record));
        count--;
        if
        :: is_lease ->
            ticket = (tickets & 2 -> 2 : 1);
            tickets = tickets | 1 << ticket;
            STORE(TICKET_RECORD(ticket), record);
            STORE(TICKET_OWNER(ticket), me)
        :: else -> in_use = in_use & ~(1 << record)
        fi
    fi;
    witness();
    record = 0;
    value = 0
}

inline wake_those_who_can_go() {
    do
    :: other < PROCESSES -> woken[other] = woken[other] || (is_queued[other] && SUPPLY(SIDE_OF(other)) > 0); other++
    :: else -> break
    od;
    other = 0
}

#define LEAD(which) (counted[which] - counted[1 - which])
#define RESUME(which, until_fallback, serial, spare) \
    d_step { \
        STORE(SEEN(which), counted[1 - which]); \
        STORE(TERMS(which), PACK(LEAD(which) + SUPPLY(which) - waiting[which], LEAD(which) + (until_fallback), \
                                 serial - counted[which], spare - counted[which])) \
    }; \
    d_step { \
        RELEASES(RESUME_FENCE); \
        STORE(SIDE_LOCK(which), (SUPPLY(1 - which) >= waiting[1 - which] || WITHOUT == SHUTTING -> FREE : SHUT)) \
    }

/* It waits for a moment at which the lock is to be had, and then may still find a side busy. */
inline run_locked() {
    d_step {
        !PENDING(LOCK) && (!memory[LOCK] || IS_DEAD(memory[LOCK])) && IS_VACANT(PUT) && IS_VACANT(GET);
        took_over = memory[LOCK] != 0;
        memory[LOCK] = OWNER(me)
    }
    pause(PUT);
    pause(GET);
    if
    :: d_step { gave_up && RELEASES(UNLOCK_FENCE); STORE(LOCK, (took_over -> NOBODY : 0)); gave_up = false; took_over = false }
    :: !gave_up ->
        d_step {
            took_over = false;
            count_fast_path();
            settle_leases();
            if
            :: has_died -> SET_QUEUED(victim, false)
            :: else
            fi;
            served = ticket || SUPPLY(side) > (is_queued[me] -> 0 : waiting[side]);
            if
            :: ticket -> release(ticket); leased[me] = 0; ticket = 0
            :: !ticket && served -> put_or_get()
            :: else
            fi;
            SET_QUEUED(me, !served)
        }
        d_step { wake_those_who_can_go() }
        RESUME(PUT, (spares < CELLS - count -> spares : CELLS - count), total_in, oldest_spare);
        RESUME(GET, CELLS - spares, total_in - count, oldest_spare + spares);
        d_step { RELEASES(UNLOCK_FENCE); STORE(LOCK, 0); is_asleep[me] = is_queued[me] }
    fi
}

proctype peer(byte me; bit side; byte left) {
    byte made, record, value, other, ticket;
    bool is_lease, served, gave_up, took_over, has_polled;
    {
        do
        :: side == PUT && !left -> break
        :: else ->
            if
            :: ticket -> if :: try_to_acknowledge() :: skip fi
            :: !ticket && !is_queued[me] ->
#if LEASES
                if :: side == GET -> is_lease = true :: is_lease = false fi;
#endif
                if :: try_fast_path() :: skip fi
            :: else
            fi;
            if
            :: !served -> run_locked()
            :: else
            fi;
            /* A sleeper looks for itself only after a death, so a lost wake-up is not hidden. */
            d_step {
                !is_asleep[me] || woken[me] || (has_died && !has_polled);
                has_polled = has_polled || (is_asleep[me] && !woken[me]);
                is_asleep[me] = false;
                served = false
            }
        od
    } unless { victim == me };
    is_done[me] = true
}

#define LAND(word) :: d_step { PENDING(word); memory[word] = PENDING(word) - 1; PENDING(word) = 0; buffered[me]-- }
proctype cache(byte me) {
    do
    LAND(0) LAND(1) LAND(2) LAND(3) LAND(4) LAND(5) LAND(6) LAND(7) LAND(8)
    LAND(9) LAND(10) LAND(11) LAND(12) LAND(13) LAND(14) LAND(15) LAND(16)
    LAND(17) LAND(18) LAND(19) LAND(20) LAND(21) LAND(22) LAND(23) LAND(24) LAND(25)
    od
}

init {
    byte p;
    atomic {
        spares = 1;
        in_use = 1;
        for (p : 0 .. PROCESSES - 1) {
            run peer(p, SIDE_OF(p), (p < WRITERS -> PUTS : 0));
            run cache(p)
        }
        p = 0
    }
    if
    :: atomic { select (p : 0 .. PROCESSES - 1); victim = p; p = 0 }
        /* The kernel reports a death only when all the stores of the dead have landed. */
        is_done[victim] && !buffered[victim] -> has_died = true
    :: skip
    fi;
    timeout;
    /* Nothing can move. Whoever lives has finished, or sleeps with good reason. */
    for (p : 0 .. PROCESSES - 1) {
        assert(is_done[p] || (is_asleep[p] && puts - gets == (p < WRITERS -> CAPACITY : 0)))
    }
}
