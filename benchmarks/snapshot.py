"""Submitting a git checkout of 20,000 files and 200 MB, against tar and rsync."""

from __future__ import annotations

import random
import shutil
import time
from pathlib import Path

from common import Figure, medians, sandbox, show, timed

from trainctl.testing import Sandbox

FILES, SIZE = 20_000, 10_000


def _write_tree(box: Sandbox) -> Path:
    choose = random.Random(0)
    words = [choose.randbytes(choose.randrange(1, 6)).hex() for _ in range(5000)]
    text = " ".join(choose.choices(words, k=1_000_000))
    for number in range(FILES):
        start = choose.randrange(len(text) - SIZE)
        name = f"package{number % 40}/module{number % 1000}/file{number}.py"
        path = box.write(name, text[start : start + SIZE])
    box.recipe(run=["true"])
    for command in (["init"], ["add", "."], ["-c", "gc.auto=0", "commit", "-m", "start"]):
        box.git(*command)
    return path


def measure() -> list[Figure]:
    with sandbox() as box:
        edited = _write_tree(box)
        sent = []

        def submit() -> float:
            before = set(box.state.glob("blobs/*"))
            seconds = timed(["trainctl", "run", "--detach"], box)
            sent.append(sum(p.stat().st_size for p in set(box.state.glob("blobs/*")) - before))
            box.wait()
            return seconds

        def first() -> float:
            shutil.rmtree(box.state, ignore_errors=True)
            return submit()

        def edit_and_rsync() -> float:
            with open(edited, "a") as file:
                file.write(f"# {time.time()}\n")
            return timed(["rsync", "-a", "--exclude=.git", "./", box.root / "copy"], box)

        pack = ["tar", "-czf", str(box.root / "code.tgz"), "--exclude=.git", "."]
        tar, cold = medians(lambda: timed(pack, box), first, rounds=1)
        rsync, warm = medians(edit_and_rsync, submit, rounds=3)
    return [
        Figure(
            "first submit / tar -czf", cold / tar, 1, detail=f"{cold:.2f} s against {tar:.2f} s"
        ),
        Figure(
            "submit after an edit / rsync -a",
            warm / rsync,
            4,
            detail=f"{warm:.2f} s against {rsync:.2f} s",
        ),
        Figure(
            "new bytes after editing a 10 kB file",
            sent[-1] / 1000,
            None,
            "kB",
            f"of {sent[0] / 1e6:.0f} MB",
        ),
    ]


if __name__ == "__main__":
    show(measure())
