"""A saved pass as versioned plain data, and the checks of one that is loaded."""

import copy
import pickle
from collections.abc import Mapping
from typing import Any

from shmstage._base.arguments import INT64_MAX, integer, refuse
from shmstage._base.errors import InvalidArgumentError
from shmstage._loader.order import randomness
from shmstage._loader.order.chain import STATE_ERRORS, SamplerChain, first_number
from shmstage._loader.order.cursors import IndexCursor, StreamCursor, StreamState, Task, checksum
from shmstage._loader.order.position import Order, Pass, Phase, Seeds
from shmstage._loader.order.schedule import other_order

VERSION = 5
_NUMBERS = "a list of numbers"
_FIELDS: dict[str, tuple[int, Any, Any]] = {
    # The version that added it, its type, and its value where it does not apply.
    # A field may be None only if None is that value.
    "epoch": (1, int, 0),
    "delivered": (1, int, 0),
    "also_delivered": (1, _NUMBERS, []),
    "base_seed": (1, int, None),
    "global_random": (1, dict, None),
    "generators": (1, list, None),
    "sampler_epoch": (1, int, None),
    "rank": (1, int, 0),
    "first_batch": (1, int, None),
    "last_batch": (1, _NUMBERS, None),  # the number and the checksum of the latest
    "first_draw": (2, dict, None),
    "finished": (2, bool, False),
    "dataset_epoch": (2, int, None),
    "pipe_seed": (2, int, None),
    "spent_seeds": (2, _NUMBERS, []),
    "random_now": (2, dict, None),
    "places": (2, list, []),  # the StreamState of each worker
    "next_worker": (2, int, 0),
    "to_discard": (2, int, 0),
    "repeat": (3, int, 0),
    "aligns_ranks": (4, bool, False),
    "rounds_lengths": (5, bool, False),
}
_ONLY_WITHIN_AN_EPOCH = ("batch_size", "drop_last", "world size", "number of ranks", "num_workers")
_SINCE_VERSION_5 = {"later_passes": (), "told_epoch": None}  # of a place
_EXPECTED = "what a loader's state_dict() returned"


def dump(saved: Pass, settings: dict[str, Any]) -> dict[str, Any]:
    """The state of a pass, as plain data. `settings` are what a loader must have in common with this one to load it."""
    cursor = saved.cursor
    fields = {name: default for name, (_, _, default) in _FIELDS.items()} | saved.order._asdict()
    fields |= {"base_seed": saved.seeds.base, "pipe_seed": saved.seeds.pipe, "random_now": saved.random_at_save}
    fields |= {"epoch": saved.epoch, "repeat": saved.repeat, "delivered": cursor.delivered}
    fields |= {"dataset_epoch": saved.dataset_epoch, "spent_seeds": list(saved.spent_seeds)}
    if isinstance(cursor, StreamCursor):
        places = [state and _plain(state) for state in cursor.states]
        fields |= {"places": places, "next_worker": cursor.next_worker, "to_discard": cursor.to_discard}
    else:
        fields |= {"also_delivered": list(cursor.also_delivered), "finished": cursor.finished}
        if task := cursor.latest:
            fields["last_batch"] = [task.number, checksum(task.indices) if task.checksum is None else task.checksum]
    return {"version": VERSION, "settings": settings, **copy.deepcopy(fields)}


def parse(state: Any, settings: dict[str, Any], samplers: SamplerChain) -> Pass:
    """The pass that a state of any version holds. It changes nothing."""
    fields, is_stream = _checked_fields(state), settings["kind of dataset"] == "iterable"
    stored = {"kind of dataset": "map-style", **state["settings"]}  # version 1 has no other kind
    differing = [name for name, value in settings.items() if stored.get(name, value) != value]
    for name in differing:
        if name not in _ONLY_WITHIN_AN_EPOCH or not (fields["finished"] or fields["first_batch"] is None):
            raise InvalidArgumentError(
                f"the state is of a loader with {name} {stored[name]!r}, and this one has {settings[name]!r}. "
                "Build the loader as it was, or start the epoch afresh."
            )
    cursor: IndexCursor | StreamCursor
    states = tuple(map(_checked_stream_state, fields["places"]))
    if is_stream:
        cursor = StreamCursor(
            fields["delivered"], () if differing else states, fields["next_worker"], fields["to_discard"]
        )
    else:
        delivered = INT64_MAX if differing and fields["finished"] else fields["delivered"]  # however many there are now
        last = fields["last_batch"]
        latest = Task(last[0], checksum=last[-1]) if last else None
        cursor = IndexCursor(delivered, tuple(fields["also_delivered"]), latest, fields["finished"])
    order, seeds = Order(*(fields[name] for name in Order._fields)), Seeds(fields["base_seed"], fields["pipe_seed"])
    saved = Pass(Phase.LOADED, cursor, fields["epoch"], fields["repeat"], order, seeds, tuple(fields["spent_seeds"]))
    saved = saved.copy(dataset_epoch=fields["dataset_epoch"], random_at_save=fields["random_now"])
    _require_sound(saved, len(fields["places"]), stored.get("num_workers") or 1)
    return _completed_version_1(saved, samplers) if state["version"] == 1 else saved


def _plain(state: StreamState) -> dict[str, Any]:
    saved, random = (pickled and pickle.loads(pickled) for pickled in (state.saved, state.random))
    later = list(map(list, state.later_passes))
    return state._asdict() | {"saved": saved, "random": randomness.plain(random), "later_passes": later}


def _checked_stream_state(plain: Any) -> StreamState | None:
    if plain is None:
        return None
    plain = _SINCE_VERSION_5 | plain if isinstance(plain, dict) else plain
    if not isinstance(plain, dict) or plain.keys() != set(StreamState._fields):
        raise refuse("one of the state's places", plain, _EXPECTED)
    integer("the batches to skip in the state", plain["skip"])
    pickles = {name: None if plain[name] is None else pickle.dumps(plain[name]) for name in ("saved", "random")}
    try:
        later = tuple((told, integer("a number of batches", batches)) for told, batches in plain["later_passes"])
    except (TypeError, ValueError):
        raise refuse("one of the state's places", plain, _EXPECTED) from None
    fields: dict[str, Any] = plain | pickles | {"later_passes": later}
    return StreamState(**fields)


def _checked_fields(state: Any) -> dict[str, Any]:
    version = state.get("version", VERSION) if isinstance(state, Mapping) else VERSION
    if version not in range(1, VERSION + 1):
        raise refuse("the state's version", version, f"1 to {VERSION}. If it is newer, upgrade shmstage.")
    stored = [name for name, (since, _, _) in _FIELDS.items() if since <= version]
    if not isinstance(state, Mapping) or not state.keys() >= {"version", "settings", *stored}:
        raise refuse("the state", state, _EXPECTED)
    if not isinstance(state["settings"], Mapping) or "seed" not in state["settings"]:
        raise refuse("the state's settings", state["settings"], _EXPECTED)
    fields = {}
    for name, (_, kind, default) in _FIELDS.items():
        value = fields[name] = copy.deepcopy(state[name]) if name in stored else default
        label, expected = f"the state's {name}", list if kind is _NUMBERS else kind
        if value is None and default is None:
            continue
        if kind is int:
            integer(label, value)
        elif not isinstance(value, expected):
            raise refuse(label, value, f"a {expected.__name__}")
        for number in value if kind is _NUMBERS else ():
            integer(f"one of {label}", number)
    return fields


def _require_sound(saved: Pass, stream_states: int, workers: int) -> None:
    order = saved.order
    try:
        if order.first_draw is not None and order.first_draw.keys() != {"global", "own"}:
            raise ValueError("its first draw is incomplete")
        for states in (order.global_random, saved.random_at_save, (order.first_draw or {}).get("global")):
            with randomness.borrowed(randomness.restore_globals, states or {}):
                pass
        if stream_states not in (0, workers):
            raise ValueError("it has the places of another number of workers")
    except STATE_ERRORS as error:
        raise InvalidArgumentError(f"the state is damaged ({error}). Start the epoch afresh.") from None


def _completed_version_1(saved: Pass, samplers: SamplerChain) -> Pass:
    """Fills in what version 1 lacks: spent seeds, and the generators of samplers in wrappers."""
    order, seed = saved.order, saved.seeds.base
    if len(samplers.all) > len(samplers.direct):
        known = order.generators or []
        order = order._replace(generators=known + samplers.generator_states()[len(known) :])
    _require_as_many_ranks(saved, samplers)
    return saved.copy(order=order, spent_seeds=(seed,) if saved.epoch and seed is not None else ())


def _require_as_many_ranks(saved: Pass, samplers: SamplerChain) -> None:
    """Version 1 does not have their number, so this draws the first batch of the rank that saved it."""
    order = saved.order
    sharded = (one for one in samplers.direct if first_number([one], "num_replicas") and one is not samplers.seeded)
    sampler = next(sharded, None)
    if sampler is None or not saved.is_drawn or order.rank == samplers.rank or order.global_random is None:
        return
    # Rank 0 would refuse another number of ranks by its checksum. So must we, or it would wait for us.
    epoch, sampler.rank = samplers.epoch(), order.rank
    try:
        samplers.set_epoch(order.sampler_epoch or 0)
        with randomness.borrowed(randomness.restore_globals, order.global_random):
            first = next(iter(samplers.source), None)
    finally:
        sampler.rank = samplers.rank
        samplers.set_epoch(epoch or 0)
    if checksum(first) != order.first_batch:
        raise other_order()
