"""A uv workspace, and a package index on loopback for the real uv to install from."""

import functools
import http.server
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest

from kit.places import missing

# A build backend that needs nothing from an index.
BUILD = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """\
import os, zipfile

def build_editable(folder, config_settings=None, metadata_directory=None):
    name = NAME + "-1-py3-none-any.whl"
    with zipfile.ZipFile(os.path.join(folder, name), "w") as wheel:
        wheel.writestr(NAME + ".pth", os.path.abspath("src"))
        for path, text in INFO.items():
            wheel.writestr(path, text)
    return name
"""
TRAIN = """\
import dep, member, own
print("got", dep.VERSION, own.WORD, member.WORD)
"""


def _dist_info(name, version, files, script=None):
    info = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": f"[console_scripts]\n{script or ''}\n",
    }
    info = {f"{name}-{version}.dist-info/{path}": text for path, text in info.items()}
    record = f"{name}-{version}.dist-info/RECORD"
    return {**info, record: "".join(f"{path},,\n" for path in (*files, *info, record))}


class Index:
    """It has `dep` 1 and 2, and `extra` 1. A download waits while `open` is cleared."""

    def __init__(self, folder):
        self.downloads = []
        self.open = threading.Event()
        self.open.set()
        for name, version in (("dep", 1), ("dep", 2), ("extra", 1)):
            code = f"VERSION = {version}\ndef main():\n    import own; print('tool', own.WORD)\n"
            files = {f"{name}/__init__.py": code}
            files |= _dist_info(name, version, files, f"{name}-tool = {name}:main")
            (folder / name).mkdir(parents=True, exist_ok=True)
            with zipfile.ZipFile(folder / name / f"{name}-{version}-py3-none-any.whl", "w") as out:
                for path, text in files.items():
                    out.writestr(path, text)
        index = self

        class Handler(http.server.SimpleHTTPRequestHandler):
            def do_GET(self):
                if self.path.endswith(".whl"):
                    index.downloads.append(self.path)
                    index.open.wait()
                super().do_GET()

            def log_message(self, *args):
                pass

        handler = functools.partial(Handler, directory=folder)
        self.server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, daemon=True).start()


@pytest.fixture
def index(tmp_path):
    made = Index(tmp_path / "index")
    yield made
    made.open.set()
    made.server.shutdown()
    made.server.server_close()


def use_uv(env):
    """Have `env` find uv, with none of this machine's settings for it. Gives the program."""
    uv = shutil.which("uv", path=env["PATH"])
    if not uv:
        missing("uv is not installed: it is among the `dev` requirements")
    for name in [name for name in env if name.startswith("UV_")]:
        del env[name]
    env.update(UV_PYTHON_DOWNLOADS="never", UV_NO_SYSTEM_CONFIG="1", UV_PYTHON=sys.executable)
    return Path(uv)


class Project:
    """The package `own`, which needs `dep` from the index and `member` of its workspace."""

    def __init__(self, sandbox, index):
        self._sandbox = sandbox
        self._index = index
        self.uv = use_uv(sandbox.env)
        sandbox.env["UV_NO_CACHE"] = "1"  # So that each build shows at the index.
        for name, folder in (("own", "."), ("member", "libs/member")):
            info = _dist_info(name, 1, [f"{name}.pth"])
            sandbox.write(f"{folder}/backend.py", f"NAME, INFO = {name!r}, {info!r}\n{BACKEND}")
        self.write_words("first")
        member = '[project]\nname = "member"\nversion = "1"\ndependencies = ["dep"]\n'
        sandbox.write("libs/member/pyproject.toml", member + BUILD)
        sandbox.write("train.py", TRAIN)
        self.require("dep==1")
        self.lock()
        self.recipe()

    def write_words(self, word):
        for path in ("src/own.py", "libs/member/src/member.py"):
            self._sandbox.write(path, f"WORD = {word!r}\n")

    def require(self, *requirements):
        self._sandbox.write(
            "pyproject.toml",
            f'[project]\nname = "own"\nversion = "1"\nrequires-python = ">=3.8"\n'
            f"dependencies = {[*requirements, 'member']}\n{BUILD}"
            '[tool.uv.workspace]\nmembers = ["libs/*"]\n'
            "[tool.uv.sources]\nmember = {workspace = true}\n"
            f'[[tool.uv.index]]\nurl = "{self._index.url}"\ndefault = true\n',
        )

    def lock(self):
        box = self._sandbox
        subprocess.run([self.uv, "lock", "--quiet"], cwd=box.project, env=box.env, check=True)
        self._index.downloads.clear()

    def recipe(self, **keys):
        self._sandbox.recipe(**{"activate": {"uv": "."}, "run": ["python", "train.py"], **keys})

    def hide_uv(self):
        env = self._sandbox.env
        folders = env["PATH"].split(os.pathsep)
        env["PATH"] = os.pathsep.join(f for f in folders if not Path(f, "uv").exists())


@pytest.fixture
def project(sandbox, index):
    return Project(sandbox, index)
