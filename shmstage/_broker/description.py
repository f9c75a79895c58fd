"""What a container is. It is stored once, as JSON, behind the segment's header."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

from shmstage import _core
from shmstage._base.errors import DataLossError, Error
from shmstage._broker import array_file, identity, kinds, names
from shmstage._schema.schema import Schema

_STORED_TYPES = {
    "id": str,
    "kind": str,
    "container": str,
    "shared_name": str,
    "temporary": bool,
    "ordered": bool,
    "capacity": int,
    "memory_limit": int,
    "producers": int,
    "schema": dict,
    "subscribers": int,
    "contents": str,
    "until_finished": bool,
    "until_empty": bool,
    "drops_oldest": bool,
}


def damaged(label: str, problem: object) -> DataLossError:
    return DataLossError(
        f'{label} cannot be opened: {problem}. To discard it, use `shmstage rm` on it, or if_exists="replace".'
    )


class Description(NamedTuple):
    """A container's kind, names, options and schema, as its segment stores them.

    A field that is added needs a default, which older segments get. Releases that do not know it ignore it, so if it
    changes how the segment must be used, it needs a feature bit too.
    """

    id: str  # tells this container from any other that has had its name
    kind: kinds.Kind
    container: str
    shared_name: str
    temporary: bool
    ordered: bool
    capacity: int  # like the next two, 0 is none
    memory_limit: int
    producers: int
    schema: dict[str, Any]
    subscribers: int = 0  # whom the inserts of a broadcast wait for
    contents: str = ""  # the length and version of the dataset, in a cache that release 0.3 has made
    until_finished: bool = False  # it was created with temporary=None
    until_empty: bool = False  # and by an op
    drops_oldest: bool = False

    @property
    def label(self) -> str:
        if not self.kind.is_listed:
            return "a queue of replies"
        return names.label(self.container, self.shared_name) if self.shared_name else f"a private {self.kind.name}"

    @property
    def key_components(self) -> int:
        return len(self.schema["dtypes"]) if self.kind.has_keys else 0

    @property
    def chosen_features(self) -> int:
        return _core.FEATURE_UNTIL_EMPTY * self.until_empty | _core.FEATURE_DROPS_OLDEST * self.drops_oldest

    def encode(self) -> bytes:
        return json.dumps(self._asdict() | {"kind": self.kind.name}, separators=(",", ":")).encode()

    @classmethod
    def read(cls, fd: int, label: str) -> Description:
        try:
            verified = identity.verify(fd)
        except identity.UnreadableError as problem:
            raise damaged(label, problem) from None
        try:
            known = {name: value for name, value in json.loads(verified.description).items() if name in _STORED_TYPES}
            fields: dict[str, Any] = known | {"kind": kinds.BY_NAME[known["kind"]]}
            self = cls(**fields)
            schema = Schema.from_json(self.schema, opaque_ml_dtypes=True)
            is_array = self.kind is kinds.SHARED_ARRAY
            if is_array and os.fstat(fd).st_size < array_file.START + array_file.length(schema):
                raise damaged(label, "it has been truncated")
            if (
                all(type(value) is _STORED_TYPES[name] for name, value in known.items())
                and self.key_components == verified.identity.key_components
                and self.kind.allows(verified.features)
                and self.chosen_features == verified.features & (_core.FEATURE_UNTIL_EMPTY | _core.FEATURE_DROPS_OLDEST)
                and (schema.dtypes or not self.kind.needs_dtypes)
            ):
                return self
        except DataLossError:
            raise
        except (Error, ValueError, TypeError, LookupError, AttributeError, RecursionError):
            pass
        raise damaged(label, "its description is damaged")
