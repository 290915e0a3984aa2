"""In a hold, running a `setup` step again only if its text or inputs have changed."""

from __future__ import annotations

import hashlib
import json
import os
import re
from typing import Callable, Mapping

from ..files.memo import Entry, Memo
from ..files.workspace import Workspace
from ..logs.spool import Spool
from ..process.environment import Exports
from ..process.node import Node
from ..protocol.plan import Step
from .outputs import READ_UNASKED, Outputs
from .reads import reads_of

_UNASKED = re.compile(rf"{READ_UNASKED}|(PIP|UV|CONDA|MAMBA|POETRY|HF)_\w+")


class Remembering:
    """One run's use of the memo."""

    def __init__(
        self, memo: Memo, node: Node, workspace: Workspace, outputs: Outputs, spool: Spool
    ) -> None:
        self._memo = memo
        self._node = node
        self._workspace = workspace
        self._outputs = outputs
        self._spool = spool

    def result_of(self, step: Step, produce: Callable[[], Exports]) -> Exports:
        memo, masker = self._memo, self._spool.masker
        env = self._node.environment.for_step()
        key, known = self._key(step, env), memo.steps.get(step.name)
        if known and known.key == key:
            self._spool.say(f"step {step.name} is unchanged in this hold, so it is skipped")
            return {name: text and masker.reveal(text) for name, text in known.exports.items()}
        memo.forget(step.name)
        memo.save()
        before, groups = self._workspace.files(), self._node.processes.groups()
        scratch = env.get("TRAINCTL_SCRATCH_DIR", "")
        staged = _names_in(scratch)
        exports = produce()
        after = dict(self._workspace.files())
        made = {path: after[path] for path in after.keys() - dict(before).keys()}
        touched = {path for path, changed in before if after.get(path) != changed}
        if made:  # Later steps may have filled the environment that this one has just made anew.
            names = [each.name for each in self._node.plan.steps]
            for later in names[names.index(step.name) + 1 :]:
                memo.forget(later)
        # The next run would lack its process, its changes to the code, and its scratch files.
        if not touched and self._node.processes.groups() <= groups and _names_in(scratch) == staged:
            hidden = {name: text and masker.hide(text) for name, text in exports.items()}
            memo.steps[step.name] = Entry(key, hidden, made)
        memo.save()
        return exports

    def _key(self, step: Step, env: Mapping[str, str]) -> str:
        plan, outputs = self._node.plan, self._outputs
        reads = reads_of(step.run, self._workspace.root, plan.cwd, self._workspace.code)
        named = reads.words
        if reads.runs_code:
            named |= {*plan.secrets, *(variable.name for variable in plan.user_env)}
        variables = {n: env[n] for n in sorted(env) if n in named or _UNASKED.fullmatch(n)}
        inputs = outputs.matches(step.inputs) if step.inputs else sorted(reads.files)
        files = [(path, outputs.fingerprint(path)) for path in inputs]
        writes_output = any(os.path.normpath(path) in step.run for path in plan.persist)
        facts = [
            step.run,
            step.scope,
            plan.cwd,
            variables,
            files,
            writes_output and plan.output_dir,
        ]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _names_in(folder: str) -> list[tuple[str, list[str]]]:
    return sorted((path, sorted(names)) for path, _, names in os.walk(folder))
