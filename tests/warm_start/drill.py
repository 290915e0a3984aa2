"""A run whose first attempt waits to be failed, with libraries that tell when they are imported."""

import json
import os
import re
from pathlib import Path

from local.harness import LocalHarness
from trainctl.testing import eventually

READY = "warm_start: the successors are ready"

# The end of a program. Attempts before the last wait for the test, and then rank 0 fails.
FAIL_ON_CUE = """
import os, time
attempt, shared = int(os.environ["TRAINCTL_ATTEMPT"]), os.environ["SHARED"]
print("step 1", flush=True)
while attempt < int(os.environ.get("LAST_ATTEMPT", 1)):
    if os.path.exists(f"{shared}/fail{attempt}") and os.environ.get("RANK", "0") == "0":
        os._exit(3 + attempt)
    time.sleep(0.02)
"""

# Every library begins with this.
_TELLS = """
import os
with open(os.environ["SHARED"] + "/imports", "a") as _file:
    _file.write(f"{__name__} {os.environ['TRAINCTL_ATTEMPT']} {os.getpid()}\\n")
"""


class Drill:
    def __init__(self, sandbox):
        self.box = sandbox
        self.harness = LocalHarness(sandbox)
        self.shared = self.harness.shared
        self.site = sandbox.root / "site-packages"
        self.site.mkdir()
        self.run_id = None

    def library(self, name, text=""):
        (self.site / f"{name}.py").write_text(_TELLS + text)

    def start(self, program=None, **keys):
        if program is not None:
            self.box.write("t.py", program + FAIL_ON_CUE)
        env = {"PYTHONPATH": str(self.site), **keys.pop("env", {})}
        usual = {"warm_start": True, "restarts": 3, "run": ["python3", "t.py"], "env": env}
        self.box.recipe(**{**usual, **keys})
        for cue in self.shared.iterdir():
            cue.unlink()
        self.run_id = self.harness.submit()

    def log(self):
        """With the events, less their quotes from it."""
        files = sorted(self.box.state.glob(f"**/*{self.run_id}*/spool/*.log"))
        return re.sub(r'"evidence":.*', "", "".join(path.read_text() for path in files))

    def await_log(self, text, count=1):
        try:
            eventually(lambda: self.log().count(text) >= count or self._has_ended(), repr(text))
        finally:
            assert self.log().count(text) >= count, self.log()

    def _has_ended(self):
        return '"type":"verdict"' in self.log()

    def fail(self, attempt=0):
        (self.shared / f"fail{attempt}").touch()

    def finish(self, attempt=0):
        """Fail that attempt, and give the log of a run that then succeeds and leaves nothing."""
        self.fail(attempt)
        assert self.box.wait(self.run_id)["state"] == "succeeded", self.log()
        eventually(lambda: not self.harness.leftovers(self.run_id), "the run to be gone")
        return self.log()

    def importers(self, name, attempt):
        """The ids of the processes of that attempt that have imported a library."""
        rows = map(str.split, (self.shared / "imports").read_text().splitlines())
        return [int(pid) for module, n, pid in rows if (module, int(n)) == (name, attempt)]

    def notes(self):
        events = re.findall(r'\[event\] (.*"type":"note".*)', self.log())
        notes = [json.loads(event)["text"] for event in events]
        return [note for note in notes if note.startswith("warm_start: ")]

    def views(self, attempt):
        """What `view.show` printed in that attempt, less what differs between any two runs."""
        text = self.log().replace(self.run_id, "RUN")
        text = re.sub(r"/\d{13}-\d+/", "/START/", re.sub(r"scratch-\w{12}", "scratch", text))
        views = [json.loads(view) for view in re.findall(r"\] view (.*)", text)]
        chosen = [view for view in views if view["environ"]["TRAINCTL_ATTEMPT"] == str(attempt)]
        return sorted(chosen, key=lambda view: (view["environ"].get("RANK"), view["moment"]))

    def copy_view(self):
        self.box.write("view.py", (Path(__file__).parent / "view.py").read_text())


def differences(ones, others):
    """Between two lists of views. A failure then shows no variable that is the same in both."""
    pairs = zip(map(_flat, ones), map(_flat, others), strict=True)
    return [(k, a.get(k), b.get(k)) for a, b in pairs for k in {*a, *b} if a.get(k) != b.get(k)]


def _flat(view):
    parts = {key: part if isinstance(part, dict) else {"": part} for key, part in view.items()}
    return {(key, name): value for key, part in parts.items() for name, value in part.items()}


def is_alive(pid):
    return os.path.exists(f"/proc/{pid}")
