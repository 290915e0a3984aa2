"""A generated text, and batches of it that depend on the step and the rank alone."""

from __future__ import annotations

import ctypes
import itertools
from pathlib import Path

import torch

WORDS = (
    ("the", "one", "every"),
    ("quick", "lazy", "small", "brown", "quiet"),
    ("fox", "dog", "robot", "sailor", "wizard"),
    ("finds", "paints", "follows", "carries"),
    ("a lamp.", "the moon.", "some bread.", "that boat."),
)
MASK = 2**64 - 1


def load_helper() -> ctypes.CDLL | None:
    try:
        helper = ctypes.CDLL(str(Path(__file__).resolve().parent / "csrc" / "sample_order.so"))
    except OSError:
        return None
    helper.sample_order.argtypes = [ctypes.POINTER(ctypes.c_int64), ctypes.c_int64, ctypes.c_uint64]
    helper.sample_order.restype = None
    return helper


def sample_order(count: int, seed: int, helper: ctypes.CDLL | None) -> list[int]:
    """A shuffle of range(count), which is the same with the C helper and without."""
    if helper is not None:
        buffer = (ctypes.c_int64 * count)()
        helper.sample_order(buffer, count, seed)
        return list(buffer)
    order = list(range(count))
    for i in range(count - 1, 0, -1):
        seed = (seed + 0x9E3779B97F4A7C15) & MASK
        z = ((seed ^ (seed >> 30)) * 0xBF58476D1CE4E5B9) & MASK
        z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & MASK
        j = (z ^ (z >> 31)) % (i + 1)
        order[i], order[j] = order[j], order[i]
    return order


class Corpus:
    """Every sentence of a small grammar, one character a token."""

    def __init__(self, context: int) -> None:
        self.helper = load_helper()
        sentences = [" ".join(words) for words in itertools.product(*WORDS)]
        text = " ".join(sentences[i] for i in sample_order(len(sentences), 0, self.helper))
        alphabet = {character: token for token, character in enumerate(sorted(set(text)))}
        self.vocabulary = len(alphabet)
        tokens = torch.tensor([alphabet[character] for character in text])
        self._samples = tokens.unfold(0, context + 1, context)
        self._epoch = -1
        self._order: list[int] = []

    def batch(self, step: int, rank: int, world_size: int, size: int) -> torch.Tensor:
        """`size` rows of context + 1 tokens."""
        first = (step * world_size + rank) * size
        return self._samples[[self._sample_at(first + offset) for offset in range(size)]]

    def _sample_at(self, position: int) -> int:
        epoch, index = divmod(position, len(self._samples))
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = sample_order(len(self._samples), epoch + 1, self.helper)
        return self._order[index]
