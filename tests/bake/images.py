"""Images built by the real buildah, on a base that is made of this machine's files."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kit.places import missing
from trainctl.bake import ROOT

IMAGE = "localhost/base:1"
PYTHON = Path("/usr/bin/python3")
_BASE = "FROM scratch\nCOPY root /\nENV PATH=/usr/bin COUNT=/outside/count\nRUN python3 -V\n"
# Each build copies the base several times, so it is kept small.
_UNUSED = "test config-* lib2to3 pydoc_data distutils idlelib tkinter unittest asyncio xml* _test*"
# Newer releases of buildah ask for higher limits than a sandbox may have.
_LIMITS = ("--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096")
_TOOLS = "bash sh cat chmod df dirname env head ln ls mkdir realpath rm sed sleep stat tail touch"


def _lay_out_base(root):
    """bash, a few tools and the system's Python."""
    python = PYTHON.resolve()
    library = Path("/usr/lib", python.name)
    files = [python, *(Path(shutil.which(name, path="/usr/bin:/bin")) for name in _TOOLS.split())]
    ldd = ["ldd", *files, *library.glob("lib-dynload/*.so"), Path(sys.executable).with_name("uv")]
    linked = re.findall(r"(/\S+) \(0x", subprocess.run(ldd, capture_output=True, text=True).stdout)
    for folder in ("usr/bin", "etc", "tmp", "root"):
        (root / folder).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    (root / "bin").symlink_to("usr/bin")
    (root / "usr/bin/python3").symlink_to(python.name)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    for file in files:
        shutil.copy(file, root / "usr/bin")
    for file in set(linked):
        Path(f"{root}{file}").parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, f"{root}{file}")
    unused = shutil.ignore_patterns(*_UNUSED.split())
    shutil.copytree(library, f"{root}{library}", ignore=unused, symlinks=True)


class Buildah:
    """buildah with a store of its own that holds IMAGE. It asks no registry."""

    def __init__(self, folder):
        self._folder = folder
        self._env = {"PATH": os.environ["PATH"], "HOME": str(folder), "BUILDAH_ISOLATION": "chroot"}
        _lay_out_base(folder / "base/root")
        self.first = self.build(_BASE, IMAGE, "base")

    def run(self, *words, stdin="", check=True):
        places = [f"--root={self._folder}/store", f"--runroot={self._folder}/run"]
        done = subprocess.run(
            ["buildah", *places, "--storage-driver=vfs", *map(str, words)],
            input=stdin,
            env=self._env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert not (check and done.returncode), done.stdout
        return done

    def build(self, dockerfile, tag, context="empty", flags=()):
        (self._folder / context).mkdir(exist_ok=True)
        words = ["build", "--pull-never", *_LIMITS, f"--tag={tag}", *flags, "--file=-"]
        return self.run(*words, self._folder / context, stdin=dockerfile, check=False)


@pytest.fixture(scope="session")
def buildah(tmp_path_factory):
    if not (shutil.which("buildah") and PYTHON.exists()):
        missing("buildah and the system's python3 are needed: run tests/kit/install-programs")
    folder = tmp_path_factory.mktemp("buildah")
    made = Buildah(folder)
    if made.first.returncode:
        assert os.geteuid(), made.first.stdout
        missing(f"buildah does not work for this user: {made.first.stdout}")
    yield made
    made.run("rmi", "--all", "--force")
    shutil.rmtree(folder, ignore_errors=True)


class Image:
    """One test's image. `local` jobs of its sandbox find the baked steps, as if they ran in it.

    Steps can write to the file $COUNT, during the build and in a job.
    """

    def __init__(self, buildah, sandbox):
        self._buildah = buildah
        self._sandbox = sandbox
        self.tag = f"localhost/baked:{os.urandom(4).hex()}"
        self.files = sandbox.root / "image"
        self.baked = Path(f"{self.files}{ROOT}")
        self.count = sandbox.root / "outside/count"
        self.count.parent.mkdir()
        sandbox.env.update(TRAINCTL_BAKED_DIR=str(self.baked / "baked"), COUNT=str(self.count))

    def build(self, dockerfile, *flags, secrets=None, context="empty"):
        """Build, and unpack the result into `files`. Gives what a failed build said, or None."""
        outside = self.count.parent
        flags = [*flags, f"--volume={outside}:{outside}", f"--volume={outside}:/outside"]
        for name, value in (secrets or {}).items():
            (self._sandbox.root / name).write_text(value)
            flags.append(f"--secret=id={name},src={self._sandbox.root / name}")
        flags.append(f"--output=type=local,dest={self.files}")
        done = self._buildah.build(dockerfile, self.tag, context, flags)
        if done.returncode:
            return done.stdout
        for marker in self.baked.glob("baked/*"):
            marker.write_bytes(marker.read_bytes().replace(ROOT.encode(), bytes(self.baked)))
        return None

    def save(self, path):
        """Write all its layers and its history to a file, uncompressed."""
        self._buildah.run("push", "--disable-compression", self.tag, f"docker-archive:{path}")
        return path

    def remove(self):
        self._buildah.run("rmi", self.tag, check=False)
        shutil.rmtree(self.files, ignore_errors=True)


@pytest.fixture
def image(buildah, sandbox):
    made = Image(buildah, sandbox)
    yield made
    made.remove()
