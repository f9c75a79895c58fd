"""The core's statuses as errors that name the container, the cause and the way out."""

import os
import resource
import time

from shmstage import _core
from shmstage._base import errors
from shmstage._base.arguments import show_bytes
from shmstage._broker import kinds
from shmstage._broker.description import Description, damaged
from shmstage._broker.info import PeerInfo, Snapshot, Want, awaited, peers_of, some_elements, traceback_of

DROPPED_LEASE = (
    "a lease was dropped unsettled, so its elements have gone back. Call ack() or abort(), or use it in a `with` block."
)
SETTLED_LEASE = "this lease has been settled already. Call ack() or abort() once, or leave that to its `with` block."
UNPICKLABLE_LEASE = "a lease cannot be pickled: only its own process can settle it. Send its element instead."
INHERITED = (
    "this lease or subscription belongs to the process that forked this one. Lease or subscribe anew in the child."
)


def no_room(description: Description, fd: int, path: str | None, needed: int, address_range: int) -> errors.Error:
    label, use_less = description.label, description.kind.to_use_less
    store = os.fstatvfs(fd)
    free, total = store.f_bavail * store.f_frsize, store.f_blocks * store.f_frsize
    largest_file = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if largest_file != resource.RLIM_INFINITY and os.fstat(fd).st_size + needed + (1 << 20) > largest_file:
        cause = f"this process may make no file above {show_bytes(largest_file)}. Raise `ulimit -f`."
    elif path and total and (free < needed + (1 << 20) or address_range > total):
        cause = (
            f"{os.path.dirname(path)} has {show_bytes(free)} of {show_bytes(total)} free. {use_less}, "
            "run `shmstage gc`, or start Docker with a larger --shm-size."
        )
    elif description.kind is kinds.SHARED_ARRAY and address_range == 0:
        cause = "the machine has not so much memory free. Make it smaller."
    else:
        cause = (
            f"the system gives it no more (its address range is {show_bytes(address_range)}). {use_less}, "
            "drop arrays that you hold, or raise `ulimit -v` before creating it."
        )
    return errors.ResourceExhaustedError(f"{label} needs {show_bytes(needed)} more, but {cause}")


def closing(seen: Snapshot) -> str:
    if not seen.closed:
        return "has no producer left, since all have finished or are lost"
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seen.closed_at_ns // 10**9))
    return f"was closed by process {seen.closed_by} at {when}"


def start_afresh(description: Description) -> str:
    if description.kind is kinds.SERVICE:
        return " Its name is free again once all its processes have left it." * bool(description.shared_name)
    return ' To start afresh, create it with if_exists="replace".' if description.shared_name else ""


def broken_run(label: str) -> errors.AlreadyExistsError:
    return errors.AlreadyExistsError(
        f"{label} holds unread elements of a run that broke off: its producer failed or died. "
        'To go on behind them, create it with if_exists="attach". To drop them and start afresh, use "replace".'
    )


def broken_run_of_ops(label: str) -> errors.AlreadyExistsError:
    return errors.AlreadyExistsError(
        f"{label} holds unread elements of a run that broke off: a process that had inserted was killed or raised. "
        "Read them or clear it first, or discard it with `shmstage rm`."
    )


def _show_peer(peer: PeerInfo) -> str:
    notes = [f"waits {wait.seconds:.1f} s for {wait.waits_for}" for wait in peer.waits[:2]]
    notes += ["producing"] * peer.producing + ["has a reservation open"] * bool(peer.reservations)
    notes += [f"has {peer.unread} unread"] * bool(peer.unread)
    notes += ["this process"] * (peer.pid == os.getpid() and peer.same_pid_namespace)
    return f"pid {peer.pid}" + (f" ({', '.join(notes)})" if notes else "")


def _and_leased(leased: int) -> str:
    return f", and {leased} more are leased" if leased else ""


def _timed_out(description: Description, seen: Snapshot, want: Want) -> errors.Error:
    attached = ", ".join(map(_show_peer, peers_of(description, seen)))
    attached += f" and {seen.unlisted_peers} more" * bool(seen.unlisted_peers)
    lost = ", ".join(str(ticket.pid) for ticket in seen.of_kind(_core.TICKET_LOST))
    size = f"{seen.size} of {description.capacity}" if description.capacity else str(seen.size)
    limit = f" of {show_bytes(description.memory_limit)}" if description.memory_limit else ""
    incomplete = f"{seen.incomplete} incomplete keys count too. If their writers have gone, complete or discard them. "
    return errors.DeadlineExceededError(
        f"{description.label}: timed out waiting for {awaited(description, seen, want)}. "
        f"It holds {size} elements and {show_bytes(seen.nbytes)}{limit}{_and_leased(seen.leased)}. "
        f"{incomplete * bool(seen.incomplete)}Attached: {attached}."
        + (f" Producers that are lost: pid {lost}." if lost else "")
    )


def not_there_yet(label: str, wanted: int, leased: int, size: int) -> str:
    return f"{label}: timed out waiting for {some_elements(wanted)}. It holds {size} elements{_and_leased(leased)}."


def producer_lost(label: str, seen: Snapshot) -> errors.PeerLostError:
    # A new producer may have taken the lost one's place since the read failed.
    lost = next(iter(seen.of_kind(_core.TICKET_LOST)), None)
    pid, traceback = (lost.pid, seen.traceback.decode(errors="replace") or None) if lost else (None, None)
    outcome = f"failed:\n{traceback}" if traceback else "died before it had finished. "
    return errors.PeerLostError(
        f"{label}: a producer (pid {pid}) {outcome}Reads go on once a new producing() block takes its place.",
        pid,
        traceback,
    )


def _no_consumer(label: str, core: _core.Handle, has_ended_well: bool) -> errors.Error:
    # A new consumer may have begun since the insert failed.
    last = next(iter(Snapshot.of(core).of_kind(_core.TICKET_LAST_CONSUMER)), None)
    pid, traceback = (last.pid, traceback_of(last, core).decode(errors="replace") or None) if last else (None, None)
    cause = f"{label} has no room, and its last consumer (pid {pid})"
    remedy = "Inserts wait again once a new consuming() block begins."
    if has_ended_well:
        return errors.CancelledError(f"{cause} has finished. {remedy}")
    outcome = f"failed:\n{traceback}" if traceback else "died. "
    return errors.PeerLostError(f"{cause} {outcome}{remedy}", pid, traceback)


def explain(
    description: Description,
    path: str | None,
    core: _core.Handle,
    status: int,
    detail: int,
    problem: str | None,
    want: Want,
) -> errors.Error:
    label = description.label
    match status:
        case _core.ST_UNLINKED:
            return errors.CancelledError(f"{label} has been unlinked. Create it again, or attach anew.")
        case _core.ST_DETACHED:
            return errors.CancelledError(f"{label}: this handle has been detached. Attach anew.")
        case _core.ST_NO_DESCRIPTOR:
            return errors.CancelledError(
                f"{label}: the program has closed this handle's file descriptor, as a daemon does when it starts. "
                "Create or attach after that."
            )
        case _core.ST_DAMAGED:
            return damaged(label, f"it is damaged ({problem})")
        case _core.ST_NO_SLOT:
            return errors.ResourceExhaustedError(
                f"{label} has no slot for this process: the limit is {_core.PEER_LIMIT} handles, and a forked "
                "child also needs a free file descriptor. Detach some handles, and attach anew."
            )
        case _core.ST_NO_ACCESS:
            return errors.InvalidArgumentError(
                f"{label} is closed to user {os.geteuid()}, so this forked child cannot use its parent's handle. "
                "Create it after changing user, or with mode=0o660 or 0o666."
            )
        case _core.ST_FORKED:
            return errors.CancelledError(
                f"{label}: this process was forked in the middle of the call, which only its parent can finish."
            )
        case _core.ST_TOO_OLD:
            return errors.InvalidArgumentError(
                f"{label} is too old for {problem}: an earlier release made it. Its other calls still work. "
                'To use this one, drain it, and create it again with if_exists="replace".'
            )
        case _core.ST_SETTLED:
            return errors.InvalidArgumentError(f"{label}: {SETTLED_LEASE}")
        case _core.ST_INHERITED:
            return errors.InvalidArgumentError(f"{label}: {INHERITED}")
        case _core.ST_UNSUBSCRIBED:
            return errors.CancelledError(f"{label}: this subscription has ended. Subscribe anew.")
        case _core.ST_NO_CONSUMER:
            return _no_consumer(label, core, bool(detail))
        case _core.ST_OTHER_LIBC:
            return errors.DataLossError(
                f"{label} cannot be opened: it was made with another C library, whose semaphores would not wake "
                "ours. Run all its processes on glibc, or all on musl."
            )
        case _core.ST_NO_SHAPE:
            return errors.InvalidArgumentError(
                f"{label}: padding these elements to one shape would make an array above 2**63 bytes. They stay "
                "queued. Dequeue them one by one."
            )
        case _core.ST_TOO_LARGE:
            return errors.ResourceExhaustedError(
                f"{label}: an element of {detail} bytes can never fit the memory_limit of "
                f"{description.memory_limit} bytes. Raise the limit, or split the element."
            )
        case _core.ST_DUPLICATE:
            return errors.DuplicateKeyError(
                f"{label}: key {detail} already has one of these components, or is leased. Get it first, use another "
                "key, or pass replace=True."
            )
        case _core.ST_PARTIAL:
            return errors.InvalidArgumentError(f"{label}: replace=True needs a whole element. Give every component.")
        case _core.ST_TAKEN:
            return errors.InvalidArgumentError(
                f"{label}: a requested component of key {detail} has been taken. Get the rest, with indices."
            )
    seen = Snapshot.of(core, brief=status != _core.ST_LOCK_TIMEOUT)
    match status:
        case _core.ST_TIMEOUT:
            return _timed_out(description, seen, want)
        case _core.ST_LOCK_TIMEOUT:
            holder = next((f"process {peer.pid}" for peer in seen.peers if peer.owner == detail), "a process")
            return errors.DeadlineExceededError(
                f"{label}: timed out waiting for the lock, which {holder} holds. If it is stopped, resume or kill it."
            )
        case _core.ST_END if description.kind.is_broadcast:
            return errors.OutOfRangeError(
                f"{label} {closing(seen)}, and has no more for this subscription.{start_afresh(description)}"
            )
        case _core.ST_END:
            left = f"holds only {some_elements(seen.size)}" if seen.size else "is empty"
            return errors.OutOfRangeError(
                f"{label} {closing(seen)}, and {left}, so it cannot give "
                f"{awaited(description, seen, want)}.{start_afresh(description)}"
            )
        case _core.ST_CLOSED:
            return errors.CancelledError(f"{label} {closing(seen)}, and takes no more.{start_afresh(description)}")
        case _core.ST_LOST:
            return producer_lost(label, seen if seen.of_kind(_core.TICKET_LOST) else Snapshot.of(core))
    return no_room(description, core.fd, path, detail, seen.range)
