"""Answering the coordinator when it asks where the workers are."""

from __future__ import annotations

import contextlib
import os
from typing import Callable

from ..control.participant import Participant
from ..files.node_files import NodeFiles
from ..logs.spool import Spool
from ..process.node import Node
from ..protocol.control import Stacks, Survey
from .group import Workers
from .hook_folder import HookFolder
from .stacks import StackSampler, grouped


class Witness:
    """One attempt's answers on this node: once for a hang, and to each survey for a client."""

    def __init__(
        self,
        node: Node,
        run: Participant,
        spool: Spool,
        files: NodeFiles,
        hook: HookFolder,
        workers: Workers,
        attempt: int,
    ) -> None:
        self._node = node
        self._run = run
        self._spool = spool
        self._files = files
        self._hook = hook
        self._workers = workers
        self._attempt = attempt
        self._hang_answered = False

    def is_asked(self) -> bool:
        return self._is_asked_about_a_hang() or self._survey_has_changed()

    def answer(self, interrupt: Callable[[], object]) -> None:
        """Whatever is asked, if anything."""
        run, node = self._run, self._node
        if self._is_asked_about_a_hang():
            self._hang_answered = True
            ranks = self._sampler().sample(dump=True, hangs=True)
            for rank, sample in sorted(ranks.items()):
                stack = sample.threads or sample.main
                self._spool.say(
                    f"the job hangs, and {node.label(f'rank {rank}')} is here:\n{stack}"
                )
            suspects = [] if node.role.background else [ranks]  # An idle server holds nobody up.
            stacks = Stacks(self._attempt, grouped(suspects, node, self._tidy))
            run.say(run.report._replace(stacks=stacks))
        if self._survey_has_changed():
            name, survey = run.directive.survey, None  # An old one would travel with each report.
            if name:
                survey = Survey(name, grouped(self._sampler().survey(interrupt), node, self._tidy))
                self.keep_dumps()
            run.say(run.report._replace(survey=survey))

    def keep_dumps(self) -> None:
        """Put what the flight recorders have written among the artifacts."""
        with contextlib.suppress(OSError):
            if names := os.listdir(self._hook.dumps):
                # Set aside at once, as the storage may be slow and the next attempt quick.
                folder = f"{self._hook.dumps}-{os.urandom(4).hex()}"
                os.mkdir(folder)
                for name in names:
                    os.rename(os.path.join(self._hook.dumps, name), os.path.join(folder, name))
                artifacts, attempt = self._files.artifacts, self._attempt
                self._files.storage.soon(lambda: artifacts.keep_dumps(folder, attempt))

    def _is_asked_about_a_hang(self) -> bool:
        return self._run.directive.stacks and not self._hang_answered

    def _survey_has_changed(self) -> bool:
        answered = self._run.report.survey
        return self._run.directive.survey != (answered.name if answered else "")

    def _sampler(self) -> StackSampler:
        node = self._node
        roots = {rank: child.pid for rank, child in self._workers.children.items()}
        return StackSampler(self._hook.path, node.processes, roots, not node.role.has_ranks)

    def _tidy(self, stack: str) -> str:
        """Each node's code lies in another folder, which must not count."""
        stack = stack.replace(self._files.workspace.root + "/", "")
        return self._spool.masker.mask_text(stack)
