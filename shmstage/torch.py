"""The loader for PyTorch: `from shmstage.torch import DataLoader`."""

import warnings
from typing import Any

from shmstage._loader.loader import Loader, T_co

try:
    import torch
    from torch.utils.data._utils.pin_memory import pin_memory
except ModuleNotFoundError as error:
    raise ModuleNotFoundError('shmstage.torch needs PyTorch: pip install "shmstage[torch]"', name="torch") from error

__all__ = ["DataLoader"]


class DataLoader(Loader[T_co]):
    """`shmstage.Loader`, yielding tensors. It replaces `torch.utils.data.DataLoader`."""

    _yields_tensors = True
    _pins = False

    def _prepare_pinning(self) -> None:
        self._pins = self.pin_memory and torch.accelerator.is_available()
        if self.pin_memory and not self._pins:
            warnings.warn("pin_memory is set, but there is no accelerator, so memory is not pinned", stacklevel=3)

    def _finished(self, batch: Any) -> Any:
        return pin_memory(batch) if self._pins else batch
