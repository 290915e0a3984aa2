"""A baked Dockerfile as a shell script, for the GKE tests, whose base is this machine itself."""

import json
import shlex
import subprocess

from trainctl.bake import ROOT
from trainctl.bake.writing import STAGING


def instructions(text):
    """Each instruction's word and arguments."""
    for line in text.replace("\\\n", "").split("\n"):
        if line.strip() and not line.startswith("#"):
            yield line.partition(" ")[::2]


def as_script(text, root=ROOT):
    """With `root` in place of /opt/trainctl, and with no secrets."""
    lines = [f"mkdir -p {root}"]
    for word, rest in instructions(text):
        if word == "RUN" and rest.startswith("["):
            words = json.loads(rest)
            words[3] = words[3].replace(STAGING, f"{root}/staging")
            lines.append(shlex.join(words))
        elif word == "RUN":
            lines.append(rest[rest.index("python3 ") :].replace(ROOT, str(root)))
        elif word == "COPY":
            _, source, target = rest.replace(ROOT, str(root)).split()
            lines.append(f"cp -rT {source.replace(STAGING, f'{root}/staging')} {target}")
    return "\n".join(lines) + "\n"


def build(text, root, env):
    """Gives the shell if it fails, or None."""
    done = subprocess.run(["sh", "-ec", as_script(text, root)], env=env, capture_output=True)
    return done if done.returncode else None
