"""The loader for PyTorch: `from shmstage.torch import DataLoader`, or `enable()` for the loaders that others make."""

from shmstage._torch.loader import DataLoader
from shmstage._torch.takeover import disable, enable

__all__ = ["DataLoader", "disable", "enable"]
