"""What a container is. It is stored once, as JSON, behind the segment's header."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from shmstage import _core
from shmstage._broker import names
from shmstage._errors import DataLossError, Error
from shmstage._schema.schema import Schema

KINDS = ("StagingArea", "FIFOQueue", "PaddingFIFOQueue", "MapStagingArea", "Queue")
_TYPES = {"str": str, "bool": bool, "int": int, "dict[str, Any]": dict}


def damaged(label: str, problem: object) -> DataLossError:
    return DataLossError(
        f'{label} cannot be opened: {problem}. To discard it, use `shmstage rm` or if_exists="replace".'
    )


@dataclasses.dataclass(frozen=True)
class Description:
    id: str
    kind: str
    container: str
    shared_name: str
    temporary: bool
    ordered: bool
    capacity: int  # like the next two, 0 is none
    memory_limit: int
    producers: int
    schema: dict[str, Any]

    @property
    def label(self) -> str:
        return names.label(self.container, self.shared_name) if self.shared_name else f"a private {self.kind}"

    @property
    def key_components(self) -> int:
        return len(self.schema["dtypes"]) if self.kind == "MapStagingArea" else 0

    def encode(self) -> bytes:
        return json.dumps(vars(self), separators=(",", ":")).encode()

    @classmethod
    def read(cls, fd: int, label: str) -> Description:
        try:
            text, key_components = _core.identify(fd)
        except ValueError as problem:
            raise damaged(label, problem) from None
        try:
            self = cls(**json.loads(text))
            schema = Schema.from_json(self.schema, opaque_ml_dtypes=True)
            if (
                all(type(getattr(self, field.name)) is _TYPES[str(field.type)] for field in dataclasses.fields(cls))
                and self.kind in KINDS
                and self.key_components == key_components
                and (schema.dtypes or self.kind in ("StagingArea", "Queue"))
            ):
                return self
        except (Error, ValueError, TypeError, LookupError, AttributeError, RecursionError):
            pass
        raise damaged(label, "its description is damaged")
