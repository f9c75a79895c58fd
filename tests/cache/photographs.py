"""Datasets that decode files, for the tests of caches."""

import functools
import io
import random

import numpy as np
from PIL import Image

SIDE = 64
NBYTES = SIDE * SIDE * 3


@functools.cache
def encoded(number, format="JPEG"):
    pixels = np.random.default_rng(number).integers(0, 256, (SIDE, SIDE, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


def decoded(number):
    return np.array(Image.open(io.BytesIO(encoded(number))))


class Photographs:
    """Each sample has a draw, and a count of the reads before it."""

    def __init__(self, length=16, first=0):
        self.length, self.first, self.reads = length, first, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index >= self.length:
            raise IndexError(index)
        self.reads += 1
        return decoded(self.first + index), random.random(), self.reads


class Stream:
    def __iter__(self):
        return map(decoded, range(8))
