"""The state folders that the release wrote, moved into a sandbox. make_state.py made them."""

import json
import shutil
import tarfile

import yaml

from kit.places import ROOT
from released.release import COMMIT

DATA = ROOT / "tests" / "data" / "released" / COMMIT


def kubernetes_places(namespace):
    """What a ref says of its cluster, which differs from one lab and test to the next."""
    config = yaml.safe_load(namespace.lab.kubeconfig.read_text())
    return {"namespace": namespace.name, "server": config["clusters"][0]["cluster"]["server"]}


def restore(name, sandbox, *, results, places=None):
    """Copy one backend's files, and give what the release said of each run, by the run's name.

    Without `results`, the records are those of runs that no client has looked at since they began.
    """
    places = {"root": str(sandbox.root), **(places or {})}
    with tarfile.open(DATA / f"{name}.tar.xz") as archive:
        files = {file.name: archive.extractfile(file).read() for file in archive if file.isfile()}
    before = json.loads(files["./origin.json"])["places"]
    for path, data in files.items():
        for key, place in places.items():
            data = data.replace(before[key].encode(), place.encode())
        (sandbox.root / path).parent.mkdir(parents=True, exist_ok=True)
        (sandbox.root / path).write_bytes(data)
    if not results:
        shutil.copytree(sandbox.root / "unseen", sandbox.state / "runs", dirs_exist_ok=True)
    return json.loads((sandbox.root / "origin.json").read_text())["runs"]
