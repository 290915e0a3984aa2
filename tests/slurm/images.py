"""An image for the real Apptainer."""

import re
import shutil
import subprocess
from pathlib import Path


def build_image(lab, folder):
    """A SIF of bash, a few tools and the system's Python: no trainctl, submitit or Slurm."""
    root, python = folder / "root", Path("/usr/bin/python3").resolve()
    library = Path("/usr/lib", python.name)
    tools = "bash sh cat df env head ls mkdir rm sleep stat tail touch"
    programs = [python, *(Path("/usr/bin", name) for name in tools.split())]
    linked = [*programs, *library.glob("lib-dynload/*.so")]
    needed = subprocess.run(["ldd", *linked], capture_output=True, text=True).stdout
    for path in {*programs, *map(Path, re.findall(r"(/\S+) \(0x", needed))}:
        (root / path.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path.relative_to("/"))
    unused = shutil.ignore_patterns("test", "config-*", "lib2to3", "pydoc_data", "distutils")
    shutil.copytree(library, root / library.relative_to("/"), ignore=unused, symlinks=True)
    (root / "usr/bin/python3").symlink_to(python.name)
    (root / "bin").symlink_to("usr/bin")
    (root / "etc").mkdir()
    (root / "etc/image").write_text("inside\n")
    build = ["build", "--mksquashfs-args=-noD -noF -no-duplicates", folder / "test.sif", root]
    env = {"PATH": "/usr/sbin:/usr/bin", "HOME": str(folder)}
    subprocess.run([lab.bin / "apptainer", *build], env=env, check=True, capture_output=True)
    return str(folder / "test.sif")
