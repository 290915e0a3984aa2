"""Stands in for `docker build`: carries out a Dockerfile's instructions on this machine."""

import re
import shutil
import subprocess
from pathlib import Path

IMAGE_ROOT = "/opt/trainctl"


def instructions(text):
    """Each instruction's word and arguments, and the body of its here-document, if any."""
    lines = iter(text.split("\n"))
    for line in lines:
        if line.strip() and not line.startswith("#"):
            word, _, rest = line.partition(" ")
            body = None
            if opened := re.fullmatch(r"<<'(\w+)' (.+)", rest):
                body = "".join(f"{item}\n" for item in iter(lines.__next__, opened[1]))
                rest = opened[2]
            yield word, rest, body


def build(text, root, env, secrets=None):
    """Build with `root` in place of /opt/trainctl. Gives the first RUN that fails, or None."""
    for word, rest, body in instructions(text):
        rest = rest.replace(IMAGE_ROOT, str(root))
        if word == "COPY":
            assert body is not None, "there is no build context"
            _write(rest, body)
        elif word == "RUN":
            while mount := re.match(r"--mount=type=secret,id=(\w+),target=(\S+) ", rest):
                if mount[1] in (secrets or {}):
                    _write(mount[2], secrets[mount[1]])
                rest = rest[mount.end() :]
            done = subprocess.run(["sh", "-c", rest], env=env, cwd="/", capture_output=True)
            shutil.rmtree(root / "secrets", ignore_errors=True)
            if done.returncode:
                return done
        else:
            assert word in ("FROM", "USER"), f"unknown instruction {word}"
    return None


def _write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
