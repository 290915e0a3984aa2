"""Runs in a hold, whose scheduler is the hold itself."""

from __future__ import annotations

import contextlib
import glob
import os
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from trainctl.agent.protocol import requests
from trainctl.agent.protocol.events import Held
from trainctl.agent.protocol.layout import RunFolder
from trainctl.agent.protocol.requests import IN, SERVE
from trainctl.errors import TrainctlError, UnreachableError, UsageError
from trainctl.home import state_home
from trainctl.model.status import Event, Failure
from trainctl.runs.channel import Channel
from trainctl.runs.events import of_kind, typed_events
from trainctl.runs.spool import SpoolReader, parse_events, read_events
from trainctl.scheduler import LogReader, Observation, Progress, Ref, Request, Scheduler, Streams
from trainctl.snapshot.store import store_bytes

if TYPE_CHECKING:
    from trainctl.model.job import Job
    from trainctl.model.machine import Machine, Options
    from trainctl.model.plan import Plan, Site

T = TypeVar("T")

_MOST_FOLLOWED = 16
"""Where nodes share no disk, each log needs a connection of its own."""


class GuestScheduler(Scheduler):
    """It reaches one hold through `exec`, so it works wherever that does."""

    poll_interval = 1.0
    stops_on_interrupt = True

    def __init__(self, host: Scheduler, hold_id: str, hold: Ref) -> None:
        """`host` is the hold's own scheduler, and `hold` its ref."""
        self._host = host
        self._hold_id = hold_id
        self._hold = hold
        self._channels: dict[int, Channel] = {}
        self._spool = ""
        self._is_over = False

    def channel(self, node: int = 0) -> Channel:
        if node not in self._channels or not self._channels[node].is_open:
            self._channels[node] = self._connect(node)
        return self._channels[node]

    def site(self, job: Job, machine: Machine, options: Options, *, offline: bool) -> Site:
        return self._host.site(job, machine, options, offline=offline)

    def render(self, plan: Plan) -> Request:
        ref = {"hold": self._hold, "id": plan.run_id, "nodes": plan.job.nodes}
        return Request(text="", ref={**ref, "output_dir": plan.output_dir})

    def submit(
        self, plan: Plan, request: Request, secrets: Mapping[str, str], progress: Progress
    ) -> Ref:
        channel, text = self.channel(), store_bytes(plan.to_json().encode(), state_home())
        channel.send([*plan.blobs[1:], text], progress)
        inherited = [secret.name for secret in plan.job.secrets if secret.secret]
        sealed = channel.call("seal", dict(secrets), inherited)
        start = requests.Request(
            "start", text.digest, run=plan.run_id, secrets=sealed, nodes=plan.job.nodes
        )
        if refusal := channel.ask(start).refusal:
            raise UsageError(f"hold {self._hold_id} cannot take the run: {refusal}")
        return request.ref

    def observe(self, ref: Ref) -> Observation:
        def while_held() -> Observation | None:
            state = self.channel().ask(requests.Request("guest", run=ref["id"])).state
            if state == "unknown":  # It was never sent, or the hold has begun anew.
                return None
            return Observation(
                state="running" if state == "running" else "ended",
                events=read_events(_Spool(self, ref, [0])),
                job_id=self._hold_id,
            )

        return self.unless_over(while_held) or self._from_the_holds_log(ref["id"])

    def logs(self, ref: Ref, nodes: Sequence[int] | None, *, follow: bool) -> LogReader:
        spool = _Spool(self, ref, nodes or range(ref["nodes"]), brief=follow and not nodes)
        return SpoolReader(spool, nodes)

    def cancel(self, ref: Ref, *, force: bool) -> None:
        def stop() -> None:  # Ctrl-C may have come in the middle of another call.
            with self._connect(0) as channel:
                channel.ask(requests.Request("stop", run=ref["id"], force=force))

        self.unless_over(stop)

    def exec(self, ref: Ref, node: int, command: Sequence[str], *, tty: bool) -> int:
        return self._host.exec(self._hold, node, [IN, ref["id"], *command], tty=tty)

    def exec_on(self, ref: Ref, node: int, command: Sequence[str], streams: Streams) -> int:
        return self._host.exec_on(self._hold, node, [IN, ref["id"], *command], streams)

    def python_at_output(self, ref: Ref, output_dir: str, program: str, streams: Streams) -> int:
        return self._host.python_at_output(self._hold, output_dir, program, streams)

    def unless_over(self, use: Callable[[], T]) -> T | None:
        """None if it fails because the hold has ended."""
        if self._is_over:
            return None
        try:
            return use()
        except TrainctlError as error:
            self._is_over = self._host.observe(self._hold).state == "ended"
            if not self._is_over:
                raise UnreachableError(str(error)) from error
        return None

    def spool(self) -> str:
        self._spool = self._spool or self.channel().call("spool")
        return self._spool

    def _connect(self, node: int) -> Channel:
        host, hold = self._host, self._hold
        return Channel(f"hold {self._hold_id}", lambda to: host.exec_on(hold, node, [SERVE], to))

    def _from_the_holds_log(self, run_id: str) -> Observation:
        hold = self._host.observe(self._hold)
        with contextlib.closing(self._host.logs(self._hold, [0], follow=False)) as reader:
            events = typed_events(e for chunk in reader.drain() for e in parse_events(chunk))
        news = [(event, held) for event, held in of_kind(Held, events) if held.guest == run_id]
        if not news:
            return Observation(state="ended", forgotten=True)
        event, held = news[-1]
        if held.verdict:
            return Observation(state="ended", events=[held.verdict], job_id=self._hold_id)
        began: Event = {"type": "start", "time": event.time, "node": 0}
        failure = hold.failure or Failure(
            kind="node_lost", message=f"hold {self._hold_id} lost its nodes during the run"
        )
        return Observation(state="ended", events=[began], cancelled=hold.cancelled, failure=failure)


class _Spool:
    """A guest's `SpoolFiles`: on the nodes while they are held, and then among its artifacts."""

    def __init__(
        self, scheduler: GuestScheduler, ref: Ref, nodes: Sequence[int], *, brief: bool = False
    ) -> None:
        self._scheduler = scheduler
        self._ref = ref
        self._nodes = nodes
        self._brief = brief
        self._visited: list[int] | None = None
        self._stored: Channel | None = None
        self._places: dict[str, tuple[Channel, str]] = {}

    def sizes(self) -> Mapping[str, int]:
        found = self._scheduler.unless_over(lambda: list(self._on_nodes()))
        sizes = {}
        for channel, files in found or [self._among_artifacts()]:
            for path, size in files.items():
                self._places[posixpath.basename(path)] = channel, path
                sizes[posixpath.basename(path)] = size
        return sizes

    def read(self, ranges: Mapping[str, tuple[int, int]]) -> Mapping[str, bytes]:
        chunks = {}
        for channel in {self._places[name][0] for name in ranges}:
            names = [name for name in ranges if self._places[name][0] is channel]
            wanted = [(self._places[name][1], *ranges[name]) for name in names]
            pieces: list[bytes] = []
            for fields, data in channel.messages("send", wanted):
                pieces.append(data)
                if "ended" in fields:
                    chunks[names.pop(0)], pieces = b"".join(pieces), []
        return chunks

    def _on_nodes(self) -> Iterator[tuple[Channel, Mapping[str, int]]]:
        scheduler, spool = self._scheduler, glob.escape(self._scheduler.spool())
        if self._visited is None:
            seen = (
                scheduler.channel().call("sizes", f"{spool}/node*.events")
                if any(self._nodes)
                else {}
            )
            shared = {0, *(int(os.path.basename(path)[4:].partition("-")[0]) for path in seen)}
            apart = [node for node in self._nodes if node not in shared]
            self._visited = [0, *(apart[-_MOST_FOLLOWED:] if self._brief else apart)]
        pattern = f"{spool}-{self._ref['id']}/node*"
        channels = [scheduler.channel(node) for node in self._visited]
        return ((channel, channel.call("sizes", pattern)) for channel in channels)

    def _among_artifacts(self) -> tuple[Channel, Mapping[str, int]]:
        scheduler, ref = self._scheduler, self._ref
        if not (self._stored and self._stored.is_open):
            self._stored = Channel.to_output(
                f"run {ref['id']}",
                lambda *given: scheduler.python_at_output(ref, ref["output_dir"], *given),
            )
        pattern = RunFolder("", ref["id"]).root + "/node*/node*"
        return self._stored, self._stored.call("sizes", pattern)
