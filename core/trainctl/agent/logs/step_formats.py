"""The formats in which trainers print their steps and losses, for the agent and the report alike.

Megatron-LM    iteration   30/  500 | elapsed time per iteration (ms): 812.3 | lm loss: 2.4E+00 |
torchtitan     step: 20  loss:  7.1021  grad_norm:  1.2
nanoGPT        iter 7: loss 2.1034, time 35.20ms, mfu 1.20%
Hugging Face   25%|##5       | 5/20 [00:01<00:01,  8.72it/s]    and    {'loss': '0.52', ...}

The first three are cases of one rule, which fits most hand-written loops too.
"""

from __future__ import annotations

import re
from typing import Iterator, NamedTuple, Pattern, Sequence

SEARCHED = 2000
"""So many characters of each line are read."""

_NUMBER = r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|(?:nan|inf|infinity)(?![a-z]))"
_IS = r"""['"]?[ :=]+['"]?"""


def _word(word: str, not_after: Sequence[str]) -> str:
    # The word comes first, as a pattern that starts with a literal is found many times faster.
    return word + "".join(f"(?<!{before}{word})" for before in not_after)


_EVALUATION = ("val ", "valid ", "validate ", "validation ", "evaluating ", "evaluation ", "test ")
# Not `max_step=9`, `ms/step 35`, `per step: 4`, `resumed from step 8` or `saved at step 8`.
_NO_STEP = (r"[a-z0-9/-]", r"(?<!global)_", "per ", "from ", "(?<!loss) at ", *_EVALUATION)
_COUNT = r"(\d{1,3}(?:,\d{3}){1,4}|\d{1,15})(?!\.?\d)"
_STEP = re.compile(_word("step", _NO_STEP) + _IS + _COUNT)
_ITERATION = re.compile(_word("iter", _NO_STEP) + "(?:ation)?" + _IS + _COUNT)
_NO_LOSS = (r"[a-z0-9]", r"(?<!train)[_/]", "best ", *_EVALUATION)
_LOSS = re.compile(rf"{_word('loss', _NO_LOSS)}{_IS}(?:tensor\()?({_NUMBER})")
# Megatron leaves a loss that is NaN out of its line, and counts it here.
_NAN_COUNT = re.compile(r"number of nan iterations: +[1-9]")
_SECONDS = re.compile(rf"step_time{_IS}({_NUMBER})")
_MILLISECONDS = re.compile(rf"time (?:per iteration \(ms\): |(?=[\d.]+ms))({_NUMBER})")
# Trainer's bar has no label, unlike those of downloads and data sets.
_BAR = re.compile(r" *\d+%\|[^|]*\| *(\d{1,15})/(\d{1,15}) \[[^\]]*(?:it/s|s/it)")
_TRAINER_LOG = re.compile(r"\{'(?:loss|train_runtime)': ")
_ESCAPE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_CURSOR_UP = "\x1b[A"

_STEP_CLUES = [
    re.compile(clue)
    for clue in (
        rb"""step['"]?[ :=]+['"]?[\d\x1b]""",  # A colour may come before the number.
        rb"""iter(?:ation)?['"]?[ :=]+['"]?[\d\x1b]""",
        rb"%\|",
        rb"\{'(?:loss|train_runtime)'",
    )
]
_NAN_CLUES = [re.compile(rb"nan(?![a-z]| iterations: +0)"), re.compile(rb"inf(?:inity)?(?![a-z])")]


class Reading(NamedTuple):
    """What one line says of the training."""

    step: int | None = None
    loss: float | None = None
    step_time: float | None = None
    bar: int | None = None
    """The length of the progress bar that the step is from."""
    of_trainer: bool = False
    """Hugging Face's Trainer logged it, at the step that its bar shows."""


def read_line(line: str, pattern: Pattern[str] | None = None) -> Reading | None:
    """By the user's `pattern`, or without one by the built-in formats."""
    text = plain(line)[:SEARCHED]
    if pattern:
        return _read_by(pattern, text)
    text = text.lower()
    if bar := _BAR.match(text):
        # An evaluation's bar is drawn below the training's, and then the cursor goes back.
        is_nested = line.endswith(_CURSOR_UP)
        return None if is_nested else Reading(int(bar[1]) or None, _loss(text), bar=int(bar[2]))
    if step := _first_step(text):
        return Reading(int(step[1].replace(",", "")), _loss(text), _step_time(text))
    if _TRAINER_LOG.search(text):
        return Reading(loss=None if "'train_runtime'" in text else _loss(text), of_trainer=True)
    return None


class StepCounter:
    """One process's readings, in order, less those that its earlier lines show to be no steps."""

    def __init__(self) -> None:
        self.step: int | None = None
        self._has_loss = False
        self._last_bar = Reading()
        self._training_bar: int | None = None

    def take(self, reading: Reading) -> Reading | None:
        if reading.bar is not None:
            self._last_bar = reading
            if not reading.step or (self._has_loss and reading.bar != self._training_bar):
                return None
        elif reading.of_trainer:
            self._has_loss, self._training_bar = True, self._last_bar.bar
            reading = reading._replace(step=self._last_bar.step, bar=self._last_bar.bar)
        elif reading.loss is not None:
            self._has_loss = True
        elif self._has_loss and (reading.step or 0) < (self.step or 0):
            return None  # It only mentions an earlier step.
        if reading.step is not None:
            self.step = reading.step
        return reading


def step_lines(lines: bytes, pattern: Pattern[str] | None = None) -> Iterator[str]:
    """Those that may have a reading, newest first. It is far quicker than reading them all."""
    if not pattern:
        return reversed(_lines_with(_STEP_CLUES, lines))
    text = plain(lines.decode(errors="replace")).split("\n")
    return (line for line in reversed(text) if line and pattern.search(line, 0, SEARCHED))


def nan_lines(lines: bytes) -> list[str]:
    """Those that may have a loss that is not finite, in whatever format."""
    return _lines_with(_NAN_CLUES, lines)


def plain(text: str) -> str:
    """Without its colours."""
    return _ESCAPE.sub("", text) if "\x1b" in text else text


def number(text: str | None) -> float | None:
    """What a user's group holds. `\\S+` takes the comma after a number too."""
    try:
        return float(text.strip(",;|'\"")) if text else None
    except ValueError:
        return None


def _read_by(pattern: Pattern[str], text: str) -> Reading | None:
    if not (match := pattern.search(text)):
        return None
    groups = match.groupdict()
    step = number((groups["step"] or "").replace(",", ""))
    loss = number(groups["loss"]) if "loss" in groups else _loss(text.lower())
    if step is not None and 0 <= step < 1e15:
        return Reading(int(step), loss)
    return None if loss is None else Reading(loss=loss)


def _first_step(text: str) -> re.Match[str] | None:
    step, iteration = _STEP.search(text), _ITERATION.search(text)
    return iteration if iteration and not (step and step.start() < iteration.start()) else step


def _loss(text: str) -> float | None:
    if _NAN_COUNT.search(text):
        return float("nan")
    match = _LOSS.search(text)
    return float(match[1]) if match else None


def _step_time(text: str) -> float | None:
    if match := _SECONDS.search(text):
        return float(match[1])
    match = _MILLISECONDS.search(text)
    return float(match[1]) / 1000 if match else None


def _lines_with(clues: Sequence[Pattern[bytes]], lines: bytes) -> list[str]:
    searched = lines.lower()
    found = {}
    for clue in clues:
        end = 0
        while match := clue.search(searched, end):
            start = lines.rfind(b"\n", 0, match.start()) + 1
            end = lines.index(b"\n", match.start())
            found[start] = lines[start : min(end, start + 4 * SEARCHED)]
    return [found[start].decode(errors="replace") for start in sorted(found)]
