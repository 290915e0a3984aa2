"""Observing many jobs with as few round trips, and as few of Slurm's commands, as one takes.

Each job's observer runs until it needs an answer that is not at hand. All those scripts are then
sent as one, and the observers start again. So each still reads in its own order.
"""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from shlex import quote

from trainctl import Observation, Ref, TrainctlError
from trainctl_slurm.job import SlurmJob
from trainctl_slurm.login import LoginHost
from trainctl_slurm.observer import Observer
from trainctl_slurm.shell import Input, Reply

Seen = Observation | TrainctlError
Question = tuple[str, int]
"""A script, and how often its observer has run it before."""


class _Unanswered(BaseException):
    """The observer must wait for the next round. It is no error, so nothing may catch it."""

    def __init__(self, question: Question) -> None:
        self.question = question


class _Replay(LoginHost):
    """A login host, as far as its answers are known."""

    def __init__(self, host: LoginHost, answers: dict[Question, Reply]) -> None:
        super().__init__(host.ssh, cluster=host.cluster)
        self._answers = answers
        self._asked: Counter[str] = Counter()

    def run(self, script: str, given: Input | None = None) -> Reply:
        question = script, self._asked[script]
        self._asked[script] += 1
        if question not in self._answers:
            raise _Unanswered(question)
        return self._answers[question]


def survey(refs: Sequence[Ref], host_of: Callable[[Ref], LoginHost]) -> list[Seen | None]:
    by_host: defaultdict[LoginHost, dict[int, Ref]] = defaultdict(dict)
    for index, ref in enumerate(refs):
        if ref.get("job"):
            by_host[host_of(ref)][index] = ref
    seen: dict[int, Seen] = {}
    for host, own in by_host.items():
        try:
            seen |= _in_rounds(host, own)
        except TrainctlError as error:
            seen |= dict.fromkeys(own, error)
    return [seen.get(index) for index in range(len(refs))]


def _in_rounds(host: LoginHost, refs: dict[int, Ref]) -> dict[int, Seen]:
    ids = ",".join(ref["job"] for ref in refs.values())
    answers: dict[Question, Reply] = {}
    seen: dict[int, Seen] = {}
    while True:
        questions = set()
        for index in refs.keys() - seen.keys():
            job = SlurmJob(_Replay(host, answers), refs[index], asked_with=ids)
            try:
                seen[index] = Observer(job, refs[index].get("after")).observe()
            except _Unanswered as waiting:
                questions.add(waiting.question)
            except TrainctlError as error:
                seen[index] = error
        if not questions:
            return seen
        replies = _run_all(host, [script for script, _ in questions])
        answers.update(zip(questions, replies, strict=True))


def _run_all(host: LoginHost, scripts: Sequence[str]) -> list[Reply]:
    mark = os.urandom(16).hex()
    each = (
        'one() { { said=$(eval "$1" 2>&1 >&3 3>&-); } 3>&1; '
        f"printf '{mark}%s{mark}%s{mark}' $? \"$said\"; }}"
    )
    reply = host.run("\n".join([each, *(f"one {quote(script)}" for script in scripts)]))
    parts = reply.output.split(mark.encode())
    if len(parts) != 3 * len(scripts) + 1:
        raise TrainctlError(f"could not read the jobs' files on {host.name}: {reply.error}")
    return [
        Reply(int(code), output, error.decode(errors="replace").strip())
        for output, code, error in zip(parts[::3], parts[1::3], parts[2::3], strict=False)
    ]
