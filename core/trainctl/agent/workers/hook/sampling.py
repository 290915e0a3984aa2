"""Telling the agent where this process's threads are.

A thread answers, as only under the interpreter's lock is it safe to read the stacks of a running
program. If that lock is never given up, signal URG makes `faulthandler` answer. URG is ignored by
default, so it harms no process that lacks the handler.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import faulthandler
import marshal
import os
import sys

from . import flight_recorder
from .channel import out_of_the_way

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

SAMPLE, SAMPLE_AND_DUMP = b"s", b"d"
"""What the agent writes to the pipe `PID.ask`. The answer comes in `PID.answer`."""
NO_THREAD = "no-thread"
"""A file in the hook's folder: the program is to keep its single thread."""
_MOST_FRAMES = 100


def start(folder: str) -> None:
    stem = f"{folder}/{os.getpid()}"
    flight_recorder.redirect(folder)
    try:
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
        output = os.open(f"{stem}-{os.environ.get('RANK', '')}.stack", flags, 0o600)
        faulthandler.register(_signal.SIGURG, out_of_the_way(output))
        if os.path.exists(f"{folder}/{NO_THREAD}"):
            return
        if not os.path.exists(stem + ".ask"):
            os.mkfifo(stem + ".ask", 0o600)
        questions = out_of_the_way(os.open(stem + ".ask", os.O_RDWR))
        # The thread inherits this mask, and so takes no signal from the program.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            _thread.start_new_thread(_serve, (questions, stem, _thread.get_ident()))
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    except (OSError, ValueError, RuntimeError, ImportError):
        return


def _serve(questions: int, stem: str, main_thread: int) -> None:
    try:
        while asked := os.read(questions, 64):
            stacks = _stacks(main_thread)
            counters = flight_recorder.counters()
            if SAMPLE_AND_DUMP in asked:
                flight_recorder.dump(os.path.dirname(stem))
            with open(stem + ".part", "wb") as file:
                marshal.dump((stacks, counters), file, 4)
            os.replace(stem + ".part", stem + ".answer")
    except OSError:  # The program has closed the pipe, or the disk is full. The signal remains.
        return


def _stacks(main_thread: int) -> str:
    """In the words of `faulthandler`, with the main thread last."""
    tops = sys._current_frames()
    del tops[_thread.get_ident()]
    return "\n\n".join(
        "\n".join([f"Thread {thread:#018x} (most recent call first):", *_frames(tops[thread])])
        for thread in sorted(tops, key=lambda thread: thread == main_thread)
    )


def _frames(frame: FrameType | None) -> list[str]:
    lines: list[str] = []
    while frame and len(lines) < _MOST_FRAMES:
        code = frame.f_code
        lines.append(f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}')
        frame = frame.f_back
    return lines
