"""Have the release write the state folders in tests/data/released. With both labs up:

    PYTHONPATH=tests .venv/bin/python tests/released/make_state.py

It is for a new release. What an earlier one wrote is never made again, and never edited.
"""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from k8s.harness import KubernetesHarness
from kit.places import ROOT
from lab.k8s_fixtures import Lab, Namespace
from lab.slurm_fixtures import SlurmLab
from local.harness import LocalHarness
from released.release import Release
from released.state import DATA, kubernetes_places
from slurm.harness import SlurmHarness
from trainctl.testing import Sandbox, eventually

NEUTRAL = Path("/tmp/trainctl-release")
_TRAIN = """\
echo "step 1 loss 2.5 on attempt $TRAINCTL_ATTEMPT"
echo "$TRAINCTL_RUN_ID" > "$TRAINCTL_OUTPUT_DIR/checkpoint"
"""
RECIPES = {
    "success": {"run": _TRAIN},
    "failure": {
        "run": _TRAIN + 'if [ "$RANK" = 1 ]; then echo "bad batch"; exit 42; fi; sleep 600',
        "restarts": 1,
    },
    "cancel": {"run": _TRAIN + "sleep 600"},
    "requeue": {"run": _TRAIN + 'if [ "$TRAINCTL_ATTEMPT" = 0 ]; then sleep 600; fi'},
}
# Large, and no command reads them: the agent, the code, and a log's room on the disk.
_LEFT_OUT = shutil.ignore_patterns("blobs", "cache", "code*", "*.lock", "*.reserve")


def run(harness, name):
    """Give the run's record as it was before any client looked, and what the release then says."""
    box = harness.sandbox
    box.recipe(name=name, nodes=2, setup=["echo installing"], **RECIPES[name])
    run_id = harness.submit()
    (path,) = box.state.glob(f"runs/*-{run_id}.json")
    (box.root / "unseen").mkdir(exist_ok=True)
    shutil.copy(path, box.root / "unseen")
    if name in ("cancel", "requeue"):
        eventually(lambda: box.cli("logs", run_id).stdout.count("step 1") == 2, "both workers")
    if name == "cancel":
        box.cli("cancel", run_id, code=0)
    elif name == "requeue":
        harness.kill_agent(run_id, 1)
    status = box.wait(run_id)
    eventually(lambda: not harness.leftovers(run_id), "the job to be gone")
    return {"status": status, "logs": box.cli("logs", run_id, code=0).stdout.splitlines()}


def keep(harness, name, places, folders):
    box, kept = harness.sandbox, NEUTRAL / "kept" / name
    said = {recipe: run(harness, recipe) for recipe in RECIPES}
    for label, folder in {"state": box.state, "unseen": box.root / "unseen", **folders}.items():
        shutil.copytree(folder, kept / label, ignore=_LEFT_OUT)
    origin = {"places": {"root": str(box.root), **places}, "runs": said}
    (kept / "origin.json").write_text(json.dumps(origin, indent=1) + "\n")
    for path in filter(Path.is_file, kept.rglob("*")):
        for private in (ROOT, Path.home(), sys.prefix):
            assert f"{private}/" not in path.read_text(), f"{path} names {private}"
        assert not path.name.startswith("secrets"), f"{path} holds the token"
    shutil.make_archive(str(DATA / name), "xztar", kept)


def on_local(box):
    keep(LocalHarness(box), "local", {}, {})


def on_slurm(box):
    harness = SlurmHarness(box, SlurmLab())
    keep(harness, "slurm", {}, {harness.workdir.name: harness.workdir})


def on_kubernetes(box):
    namespace = Namespace(Lab())
    namespace.lab.kubectl("create", "namespace", namespace.name)
    try:
        claim = namespace.claim()
        harness = KubernetesHarness(
            box, namespace, storage=False, mounted=False, workdir_claim=claim
        )
        keep(harness, "k8s", kubernetes_places(namespace), {"claim": namespace.folder})
    finally:
        namespace.delete()


def main():
    assert not DATA.exists(), f"{DATA} is there already"
    NEUTRAL.mkdir()
    try:
        release = Release(NEUTRAL)
        release.install()

        def make(write):
            box = Sandbox(NEUTRAL / write.__name__.removeprefix("on_"), {})
            box.env["PATH"] = f"{release.python.parent}:/usr/bin:/bin"
            with release.as_client_of(box):
                try:
                    write(box)
                finally:
                    box.close()

        with ThreadPoolExecutor() as pool:
            list(pool.map(make, (on_local, on_slurm, on_kubernetes)))
    finally:
        shutil.rmtree(NEUTRAL)


if __name__ == "__main__":
    main()
