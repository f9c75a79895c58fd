"""A subclass of torch's tensor, where pickle can find it."""

import torch


class Audio(torch.Tensor):
    pass
