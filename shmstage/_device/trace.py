"""A timeline of the devices' states, in Chrome's trace format.

The file is a JSON array to which every device appends. The format lets the closing bracket be missing, so the trace of
an emulator that was killed opens too.
"""

import contextlib
import json

from shmstage._base.errors import InvalidArgumentError


class Trace:
    """Opens a path, or takes over a descriptor. What the file holds stays until `begin`."""

    def __init__(self, file: str | int) -> None:
        try:
            self._file = open(file, "ab", buffering=0)  # noqa: SIM115
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(
                f"the trace cannot be written: {error}. Give a file in a writable folder."
            ) from None

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def fileno(self) -> int:
        return self._file.fileno()

    def begin(self, title: str, num_devices: int) -> None:
        """Empties the file, and names a track for each device."""
        events = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": title}}]
        for ordinal in range(num_devices):
            name = {"name": f"device {ordinal}"}
            events.append({"ph": "M", "name": "thread_name", "pid": 1, "tid": ordinal + 1, "args": name})
        with contextlib.suppress(OSError):  # it may be a pipe
            self._file.truncate(0)
        self._append(json.dumps(events)[:-1])

    def add_span(self, ordinal: int, state: str, began: float, ended: float) -> None:
        start, end = round(began * 1e6), round(ended * 1e6)
        if end > start:
            self._append(
                f',\n{{"ph":"X","name":"{state}","pid":1,"tid":{ordinal + 1},"ts":{start},"dur":{end - start}}}'
            )

    def _append(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # a full disk must not stop a device. `end` reports it.
            self._file.write(text.encode())

    def end(self) -> str:
        """Closes the array and the file. Returns a warning if that fails."""
        try:
            with self._file as file:
                file.write(b"]\n")
        except OSError as error:
            return f"the trace is incomplete: {error}"
        return ""
