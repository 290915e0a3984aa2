"""The agent as one file, which any Python from 3.8 on can run."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from trainctl.errors import TrainctlError
from trainctl.home import write_private
from trainctl.snapshot.store import Blob, reuse, store_bytes

_AGENT = str(Path(__file__).parent.parent / "agent")
_PACKAGE = "trainctl_agent"
_BYTECODE = f"bytecode-{sys.implementation.cache_tag}-{sys.version_info.releaselevel}"

# A zipapp caches no bytecode, so this brings its own, in one piece, which is both smaller and
# quicker to load than a file for each module. A node with another Python reads the source.
_MAIN = """\
import gc, marshal, os, sys
gc.set_threshold(20000)  # Imports make many objects and no garbage.
if sys.version_info < (3, 8):
    sys.stderr.write("trainctl needs Python 3.8 or later on the nodes, not %s\\n" % sys.version)
    sys.exit(125)

class Bytecode:
    def find_spec(name, path=None, target=None):
        if name in modules:
            return type(__spec__)(name, Bytecode, is_package=name in packages)
    def create_module(spec):
        return None
    def exec_module(module):
        code = modules.pop(module.__name__)
        if isinstance(code, bytes):
            code = compile(code, module.__name__, "exec")
        exec(code, vars(module))

try:
    name = "bytecode-%s-%s" % (sys.implementation.cache_tag, sys.version_info.releaselevel)
    modules = marshal.loads(__loader__.get_data(name))
except OSError:
    modules = {}
packages = {name.rpartition(".")[0] for name in modules}
sys.meta_path.insert(0, Bytecode)

from trainctl_agent.main import main
code = main(sys.argv[1:])
sys.stdout.flush()
sys.stderr.flush()
os._exit(code)
"""


def agent_blob(home: Path, *, bytecode: bool = True) -> Blob:
    """The zipapp. It is built once for each state of its source, and each version of Python."""
    paths = _source_paths()
    stats = [(path, os.stat(path)) for path in (__file__, *paths)]
    state = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
    key = hashlib.sha256(ascii((bytecode and _BYTECODE, state)).encode()).hexdigest()
    pointer = home / "cache" / "agent" / key
    try:
        with contextlib.suppress(FileNotFoundError, ValueError):
            digest, size = pointer.read_text().split()
            if blob := reuse(home.absolute() / "blobs", digest, int(size)):
                return blob
        sources = {_PACKAGE + path.removeprefix(_AGENT): Path(path).read_bytes() for path in paths}
        blob = store_bytes(_zipped((_with_bytecode if bytecode else _solid)(sources)), home)
        write_private(pointer, f"{blob.digest} {blob.size}")
    except OSError as error:
        raise TrainctlError(f"cannot write to {home}: {error}; set TRAINCTL_HOME") from error
    return blob


def _source_paths() -> list[str]:
    paths = []
    for folder, subfolders, names in os.walk(_AGENT):
        subfolders[:] = [name for name in subfolders if name not in ("__pycache__", "standalone")]
        paths += [f"{folder}/{name}" for name in names if name.endswith(".py")]
    return sorted(paths)


def _module(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _with_bytecode(sources: Mapping[str, bytes]) -> dict[str, bytes]:
    import marshal

    modules = {
        _module(path): compile(source, path, "exec", dont_inherit=True, optimize=2)
        for path, source in sources.items()
    }
    return {**sources, _BYTECODE: marshal.dumps(modules), "__main__.py": _MAIN.encode()}


def _solid(sources: Mapping[str, bytes]) -> dict[str, bytes]:
    """The same from any Python, and small enough for `kubectl apply`, as it packs as one text."""
    hook = {path: source for path, source in sources.items() if "/workers/hook/" in path}
    modules = {_module(path): source for path, source in sources.items()}
    return {**hook, "__main__.py": _MAIN.replace("modules = {}", f"modules = {modules}").encode()}


def _zipped(files: Mapping[str, bytes]) -> bytes:
    import io
    import zipfile

    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return data.getvalue()
