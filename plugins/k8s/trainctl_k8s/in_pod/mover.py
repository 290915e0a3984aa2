"""The data mover. `wait` keeps its pod alive while a client uses it; `serve` answers that client.

A request or an answer is a line of JSON, which may announce bytes that follow it.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import os
import signal
import stat
import sys
import threading
import time
from typing import Any

HEARTBEAT = "/trainctl/work/heartbeat"
UNUSED_SECONDS = 30
SILENT_CLIENT_SECONDS = 900
CHUNK = 1 << 20


def wait() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    beat()
    while time.time() - os.stat(HEARTBEAT).st_mtime < UNUSED_SECONDS:
        time.sleep(1)


def beat() -> None:
    open(HEARTBEAT, "w").close()


def keep_beating() -> None:
    while True:
        beat()
        time.sleep(2)


def has(folder: str, digest: str) -> bool:
    found = hashlib.sha256()
    with contextlib.suppress(OSError), open(os.path.join(folder, digest), "rb") as file:
        while chunk := file.read(CHUNK):
            found.update(chunk)
    return found.hexdigest() == digest


def missing(folder: str, digests: list[str]) -> list[str]:
    return [digest for digest in digests if not has(folder, digest)]


def note(folder: str, run_id: str, digests: list[str]) -> None:
    """Note that a run needs these packs, which may be another user's to touch."""
    os.umask(0)
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
        with open(os.path.join(folder, run_id), "w") as file:
            json.dump(digests, file)


def put(folder: str, blobs: list[tuple[str, int]]) -> None:
    os.umask(0)  # the folder serves all users of the claim, and agents check what they unpack
    os.makedirs(folder, exist_ok=True)
    for digest, size in blobs:
        receive(folder, digest, size)


def receive(folder: str, digest: str, size: int) -> None:
    scratch, found = os.path.join(folder, f".part-{os.urandom(8).hex()}"), hashlib.sha256()
    try:
        with open(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
            while size and (chunk := sys.stdin.buffer.read(min(size, CHUNK))):
                signal.alarm(SILENT_CLIENT_SECONDS)
                found.update(chunk)
                size -= file.write(chunk)
        if found.hexdigest() != digest:
            raise OSError(f"{digest} arrived damaged")
        os.replace(scratch, os.path.join(folder, digest))
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(scratch)


def logs(folder: str) -> dict[str, int]:
    paths = glob.glob(os.path.join(glob.escape(folder), "node*", "node*-attempt*.log"))
    return {path: os.stat(path).st_size for path in paths}


def read(path: str, offset: int, size: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(size)


def gather(folder: str, prefix: str, suffix: str) -> bytes:
    """The text files of these names, with NULs between. Only a missing folder reads as empty."""
    try:
        names = sorted(os.listdir(folder))
    except FileNotFoundError:
        return b""
    wanted = (name for name in names if name.startswith(prefix) and name.endswith(suffix))
    return b"\0".join(read(os.path.join(folder, name), 0, -1) for name in wanted)


def files(folder: str) -> dict[str, tuple[int, float]]:
    """The size of each, and when it was last changed."""
    found = {}
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        with contextlib.suppress(FileNotFoundError):
            facts = os.lstat(os.path.join(folder, name))
            if stat.S_ISREG(facts.st_mode):
                found[name] = facts.st_size, facts.st_mtime
    return found


def notes(folder: str) -> dict[str, tuple[float, list[str] | None]]:
    """When each run's packs were noted, and which; None while its note is not whole."""
    found: dict[str, tuple[float, list[str] | None]] = {}
    for run_id, (_, noted) in files(folder).items():
        try:
            found[run_id] = noted, json.loads(read(os.path.join(folder, run_id), 0, -1))
        except (OSError, ValueError):
            found[run_id] = noted, None
    return found


def remove(seen: dict[str, float], folder: str, known: list[str]) -> list[str]:
    """Remove the files that are as they were seen, and in no new note of `folder`. Gives them."""
    removed, old = [], set(known)
    for path, modified in seen.items():
        news = set(os.listdir(folder) if os.path.isdir(folder) else ()) - old
        with contextlib.suppress(OSError):
            texts = [read(os.path.join(folder, run_id), 0, -1) for run_id in news]
            name = os.path.basename(path).encode()
            is_free = all(text.endswith(b"]") and name not in text for text in texts)
            if is_free and os.lstat(path).st_mtime == modified:
                os.unlink(path)
                removed.append(path)
    return removed


def add(path: str, text: str) -> None:
    """Write a small file, unless it exists."""
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "w") as file:
            file.write(text)


def share(folder: str) -> None:
    """Make a folder to which other users can add, if they can to the one that it is made in."""
    there = folder
    while not os.path.isdir(there):
        there = os.path.dirname(there)
    usual = os.umask(~os.stat(there).st_mode & 0o022)
    try:
        os.makedirs(folder, exist_ok=True)
    finally:
        os.umask(usual)


def answer(fields: dict[str, Any], data: bytes = b"") -> None:
    sys.stdout.buffer.write(json.dumps({**fields, "bytes": len(data)}).encode() + b"\n" + data)
    sys.stdout.buffer.flush()


def serve() -> None:
    threading.Thread(target=keep_beating, daemon=True).start()
    for ending in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(ending, lambda *_: sys.exit(1))
    offered = (missing, note, put, logs, read, gather, files, notes, remove, add, share)
    calls: dict[str, Any] = {function.__name__: function for function in offered}
    signal.alarm(SILENT_CLIENT_SECONDS)
    for line in sys.stdin.buffer:
        signal.alarm(SILENT_CLIENT_SECONDS)
        name, *arguments = json.loads(line)
        try:
            result = calls[name](*arguments)
        except OSError as error:
            answer({"error": str(error)})
            # Reading on lets a client that is still sending come to see the answer.
            while sys.stdin.buffer.read(CHUNK):
                pass
            return
        if isinstance(result, bytes):
            answer({}, result)
        else:
            answer({"result": result})


def run() -> None:
    """Run the program that follows, as `python3 -c` would."""
    threading.Thread(target=keep_beating, daemon=True).start()
    program, sys.argv[1:] = sys.argv[2], sys.argv[3:]
    exec(program, {"__name__": "__main__"})


if __name__ == "__main__":
    {"wait": wait, "serve": serve, "run": run}[sys.argv[1]]()
