"""A run's name, and where it keeps what it leaves in its output folder."""

from __future__ import annotations

import os
import posixpath


def new_run_id() -> str:
    # Without vowels it spells nothing, and without 0, 1 and l it can be read aloud.
    letters = "bcdfghjkmnpqrstvwxz"
    symbols = letters + "23456789"
    first, *rest = os.urandom(10)
    return letters[first % len(letters)] + "".join(symbols[byte % len(symbols)] for byte in rest)


class RunFolder:
    """The paths of a run's artifacts, as its nodes see them."""

    def __init__(self, output_dir: str, run_id: str) -> None:
        self.root = posixpath.join(output_dir, "artifacts", run_id)
        self.description = posixpath.join(self.root, "run.json")
        """Who ran what."""
        self.history = posixpath.join(self.root, "history")
        """A spool folder with the run's attempts, restarts and verdicts."""
        self.first_run = posixpath.join(self.history, "first-run")
        """Holds the id of the run that began the output folder."""
        self.updates = posixpath.join(self.root, "updates")
        """The Plans and packs that `update` has sent, by their digests."""

    def node(self, index: int) -> str:
        """The folder of that node's logs and files."""
        return posixpath.join(self.root, f"node{index}")
