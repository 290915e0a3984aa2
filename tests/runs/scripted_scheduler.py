"""A plugin whose cluster is a folder, for what a `local` run never does: wait, or go silent."""

import json
import os
import time
from pathlib import Path

import trainctl


class Cluster:
    """The test's side: it sets what the scheduler will answer."""

    def __init__(self, folder=None):
        self.folder = Path(folder or os.environ["SCRIPTED_CLUSTER"])

    def set(self, **facts):
        draft = self.folder / f"draft{os.getpid()}"
        draft.write_text(json.dumps({**self.facts, **facts}))
        draft.replace(self.folder / "facts.json")

    @property
    def facts(self):
        path = self.folder / "facts.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def log(self, *lines):
        with open(self.folder / "node0-1-attempt0.log", "a") as file:
            file.writelines(f"2026-01-01T00:00:00.000Z {line}\n" for line in lines)

    def succeed(self):
        verdict = {"type": "verdict", "time": time.time(), "node": 0, "attempts": 1}
        verdict.update(state="succeeded", exit_code=0, agreed=True)
        self.set(state="ended", events=[verdict])

    def answer(self):
        facts = self.facts
        if facts.get("silent"):
            raise trainctl.UnreachableError("the cluster does not answer")
        return facts


class Files(trainctl.SpoolFolder):
    def sizes(self):
        Cluster().answer()
        return super().sizes()


class Scripted(trainctl.Scheduler):
    name = family = "scripted"
    poll_interval = 0.1

    def site(self, job, machine, options, *, offline):
        if not offline and Cluster().facts.get("no_login"):
            raise trainctl.TrainctlError("the login has expired")
        return trainctl.Site(storage="/shared")

    def render(self, plan):
        return trainctl.Request(text=f"job {plan.run_id}", ref={"id": plan.run_id})

    def submit(self, plan, request, secrets, progress):
        cluster = Cluster()
        (cluster.folder / "submitting").touch()
        while cluster.facts.get("slow"):
            time.sleep(0.05)
        if refusal := cluster.facts.get("refuse"):
            raise getattr(trainctl, refusal)(f"no quota for {secrets['TRAINCTL_TOKEN']}")
        (cluster.folder / f"{plan.run_id}.job").write_text(json.dumps(plan.info.to_json()))
        if cluster.facts.get("lose_reply"):
            raise trainctl.UnreachableError("timed out")
        return request.ref

    def observe(self, ref):
        cluster = Cluster()
        facts = cluster.answer()
        if not (cluster.folder / f"{ref['id']}.job").exists():
            return trainctl.Observation(state="ended")
        if (cluster.folder / f"{ref['id']}.cancelled").exists():
            return trainctl.Observation(state="ended", cancelled=True)
        return trainctl.Observation(
            state=facts.get("state", "pending"),
            reason=facts.get("reason", ""),
            events=facts.get("events", ()),
            requeues=facts.get("requeues", 0),
            needs_tending=facts.get("needs_tending", False),
        )

    def tend(self, ref):
        cluster = Cluster()
        if cluster.facts.get("forbid_tending"):
            raise trainctl.TrainctlError("you may not touch it")
        cluster.set(state="ended", needs_tending=False, tended=cluster.facts.get("tended", 0) + 1)

    def logs(self, ref, nodes, *, follow):
        return trainctl.SpoolReader(Files(Cluster().folder), nodes)

    def cancel(self, ref, *, force):
        Cluster().answer()
        (Cluster().folder / f"{ref['id']}.cancelled").touch()

    def doctor(self, plan):
        return [trainctl.Finding(*finding) for finding in Cluster().answer().get("findings", ())]

    def find(self, options):
        return () if Cluster().facts.get("only_stored") else self.find_stored(options, "")

    def find_stored(self, options, prefix):
        jobs = (json.loads(path.read_text()) for path in Cluster().folder.glob(f"{prefix}*.job"))
        return [(trainctl.RunInfo.from_json(job), {"id": job["id"]}) for job in jobs]


@trainctl.hookimpl
def trainctl_schedulers():
    return [Scripted()]


@trainctl.hookimpl
def trainctl_backends():
    return [trainctl.Backend(name="scripted", schedulers=("scripted",))]


def install(sandbox, monkeypatch):
    """Make it an installed plugin, for the test and its commands, with a recipe that uses it."""
    site, folder = sandbox.root / "site", sandbox.root / "cluster"
    metadata = site / "scripted-1.dist-info"
    metadata.mkdir(parents=True)
    folder.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: scripted\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[trainctl]\nscripted = scripted_scheduler\n")
    (site / "scripted_scheduler.py").symlink_to(__file__)
    sandbox.env.update(PYTHONPATH=str(site), SCRIPTED_CLUSTER=str(folder))
    monkeypatch.setenv("SCRIPTED_CLUSTER", str(folder))
    monkeypatch.syspath_prepend(site)
    sandbox.recipe(backend="scripted", run=["true"], code="none")
    return Cluster(folder)
