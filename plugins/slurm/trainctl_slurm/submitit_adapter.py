"""All of trainctl's use of submitit, which lays the batch script out.

Nothing is pickled, the nodes need no submitit, and none of its defaults or variables reach a job.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Mapping, Sequence

from submitit import SlurmExecutor


class _Executor(SlurmExecutor):
    """submitit's executor, which may exist on a machine without srun."""

    @classmethod
    def affinity(cls) -> int:
        return 1


def batch_script(
    flags: Mapping[str, str | int | bool | None],
    omit: Collection[str],
    raw: Sequence[str],
    body: str,
) -> str:
    """`flags` have no dashes, and those that are None or in `omit` are left out. `raw` ones win."""
    executor = _Executor("/")
    executor.update_parameters(
        time=None,  # its default is five minutes
        wckey=None,  # some sites refuse its default
        stderr_to_stdout=True,
        use_srun=False,
        additional_parameters={
            name.replace("-", "_"): _escape(value) if isinstance(value, str) else value
            for name, value in flags.items()
            if value is not None
        },
    )
    # Its lines for running the command would make a worker's submitit take the job for its own.
    laid_out = executor._make_submission_file_text("", "").partition("\n# command\n")[0]
    lines = [line for line in laid_out.splitlines() if _directive(line) not in omit]
    # sbatch reads directives up to the first command, and the last of a kind wins.
    lines += [f"#SBATCH {shlex.quote(_escape(word))}" for word in _joined(raw)]
    return "\n".join([*lines, "", body.strip(), ""])


def _directive(line: str) -> str | None:
    match = re.match(r"#SBATCH --([\w-]+)", line)
    return match and match[1]


def _escape(text: str) -> str:
    return text.replace("\\", "\\\\")  # sbatch drops a backslash, even between single quotes


def _joined(raw: Sequence[str]) -> list[str]:
    """`[--mem, 4G]` as `[--mem=4G]`, so that each directive stands by itself."""
    words: list[str] = []
    for word in raw:
        if word.startswith("-") or not words:
            words.append(word)
        else:
            words[-1] += f"={word}" if words[-1].startswith("--") else word
    return words
