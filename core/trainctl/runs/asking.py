"""Putting a request to a live job's coordinator, through whatever `exec` its scheduler has."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from trainctl.agent.protocol.codec import decode, encode
from trainctl.agent.protocol.requests import ASK, REPLY_TAG, Reply, Request
from trainctl.errors import TrainctlError, UsageError

_NO_SUCH_PROGRAM = 127
_QUOTED = 1000


def ask(run_id: str, request: Request, execute: Callable[[Sequence[str]], int]) -> Reply:
    """`execute` runs a command on node 0, on this process's standard streams."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        with open(os.devnull, "rb") as nothing, _standard_streams(nothing, output, errors):
            code = execute([ASK, json.dumps(encode(request))])
        output.seek(0)
        errors.seek(0)
        replies = [line[len(REPLY_TAG) :] for line in output if line.startswith(REPLY_TAG)]
        complaint = errors.read().decode(errors="replace").strip()
    if code == _NO_SUCH_PROGRAM and ASK in complaint:
        raise UsageError(
            f"run {run_id} was started by an older trainctl, whose agent does not know "
            f"`{request.name}`. Runs that you start now do, and `trainctl exec` enters this one."
        )
    if code or not replies:
        reason = complaint[-_QUOTED:] or f"exec ended with code {code}"
        raise TrainctlError(f"run {run_id} gave no answer: {reason}")
    reply = decode(Reply, json.loads(replies[-1]))
    if reply.refusal:
        raise TrainctlError(f"run {run_id} cannot answer: {reply.refusal}; see `trainctl status`")
    return reply


@contextlib.contextmanager
def _standard_streams(*files: IO[bytes]) -> Iterator[None]:
    """By descriptor, since a scheduler may hand them to a program such as ssh."""

    def point_at(descriptors: Sequence[int]) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        for number, descriptor in enumerate(descriptors):
            os.dup2(descriptor, number)

    saved = [os.dup(number) for number in range(len(files))]
    try:
        point_at([file.fileno() for file in files])
        yield
    finally:
        point_at(saved)
        for descriptor in saved:
            os.close(descriptor)
