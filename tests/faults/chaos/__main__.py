"""`make chaos`: run seeded cases, several at once, until enough faults have struck."""

import argparse
import collections
import contextlib
import itertools
import os
import shutil
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from faults.chaos.cases import SHARES, draw
from faults.chaos.trial import Trial
from faults.harnesses import harness_on
from lab.k8s_fixtures import Lab, Namespace, locked
from lab.slurm_fixtures import SlurmLab
from trainctl.testing import Sandbox, eventually


def _fixture(name, stack):
    """What the labs' fixtures give a test."""
    if name == "slurm_lab":
        return SlurmLab()
    if name == "k8s_trainer":
        return lambda: stack.enter_context(locked("trainer", exclusive=False))
    stack.enter_context(locked("cluster", exclusive=False))
    namespace = Namespace(Lab())
    namespace.lab.kubectl("create", "namespace", namespace.name)
    stack.callback(namespace.delete)
    eventually(lambda: namespace.get("serviceaccount", "default"), "the namespace")
    return namespace


def run_case(case):
    """Give the strikes, and a report if anything was wrong. Its folder is then kept."""
    root = Path(tempfile.mkdtemp(prefix=f"chaos-{case.seed}-"))
    with contextlib.ExitStack() as stack:
        box = Sandbox(root, os.environ)
        opened = harness_on(case.scheduler, box, lambda name: _fixture(name, stack))
        trial = Trial(case, stack.enter_context(opened))
        try:
            trial.run()
        except Exception:
            trial.problems.append(f"broken trial: {traceback.format_exc()}")
    if not trial.problems:
        shutil.rmtree(root, ignore_errors=True)
        return trial, None
    return trial, f"{trial.describe()}\n  evidence: {root} and {trial.harness.shared}"


class Totals:
    """What the loop has seen so far."""

    def __init__(self):
        self.cases = self.faults = 0
        self.failed = []
        self._counts = collections.defaultdict(collections.Counter)

    def add(self, trial):
        self.cases += 1
        self.faults += len(trial.strikes)
        self.failed += [trial.case.seed] * bool(trial.problems)
        for strike in trial.strikes:
            self._counts["faults by scheduler"][trial.case.scheduler] += 1
            self._counts["faults by kind"][strike.name] += 1
            self._counts["faults by moment"][strike.moment] += 1
        if ending := trial.ending:
            self._counts["runs by ending"][ending.kind or ending.state] += 1

    def table(self):
        for title, counts in self._counts.items():
            yield f"{title}: " + ", ".join(f"{name} {n}" for name, n in counts.most_common())

    def __str__(self):
        return f"{self.faults} faults in {self.cases} runs, {len(self.failed)} with a violation"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", default="1")
    parser.add_argument("--faults", type=int, default=100, help="how many must strike")
    parser.add_argument("--at-once", type=int, default=8)
    parser.add_argument("--on", nargs="*", choices=list(SHARES), help="only these schedulers")
    parser.add_argument("--cases", nargs="*", help="run only these, by their seeds")
    args = parser.parse_args()
    seeds = args.cases or (f"{args.seed}-{number}" for number in itertools.count())
    cases = (case for case in map(draw, seeds) if case.scheduler in (args.on or SHARES))
    totals, lock, began = Totals(), threading.Lock(), time.monotonic()
    interrupted = threading.Event()

    def take():
        with lock:
            is_enough = totals.faults >= args.faults and not args.cases
            return None if is_enough or interrupted.is_set() else next(cases, None)

    def work(_):
        for case in iter(take, None):
            trial, report = run_case(case)
            with lock:
                totals.add(trial)
                if report or args.cases:
                    print(report or trial.describe(), flush=True)
                if totals.cases % 25 == 0:
                    print(f"{time.monotonic() - began:.0f}s: {totals}", flush=True)

    with ThreadPoolExecutor(args.at_once) as pool:
        try:
            list(pool.map(work, range(args.at_once)))
        finally:
            interrupted.set()
    print(*totals.table(), f"{totals}, in {time.monotonic() - began:.0f}s", sep="\n")
    if totals.failed:
        print(f'to replay them: make chaos CASES="{" ".join(totals.failed)}"')
    return 1 if totals.failed else 0


if __name__ == "__main__":
    sys.exit(main())
