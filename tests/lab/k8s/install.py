"""Fetching the programs and building the images."""

import fcntl
import importlib.util
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import suppress

from .layout import (
    IMAGES,
    INSTALL,
    PAUSE_IMAGE,
    RUNTIME,
    SITE,
    SYSTEM_PATH,
    TOOLS,
    WORKLOAD_IMAGE,
    running_pid,
)
from .system import fresh_dir, run, write

CONDA_PACKAGES = [
    "kubernetes-server=1.34.3",
    "kubernetes-client=1.34.3",
    "etcd=3.4.16",
    "coredns=1.8.4",
]
HOST_PACKAGES = {"ip": "iproute2", "nft": "nftables", "openssl": "openssl"}
RUNTIME_PACKAGES = ["containerd", "runc", "containernetworking-plugins", "busybox-static"]
IMAGE_PACKAGES = [
    "base-files",
    "bash",
    "dash",
    "coreutils",
    "findutils",
    "grep",
    "sed",
    "mawk",
    "tar",
    "gzip",
    "hostname",
    "procps",
    "util-linux",
    "libc-bin",
    "libstdc++6",
    "netbase",
    "python3",
    "python3-pip",
    "python-is-python3",
    "openmpi-bin",
]
IMAGE_PYTHON = "3.11"
PIP_PACKAGES = shlex.split(
    os.environ.get("K8S_LAB_PIP", "torch==2.13.0 numpy ray==2.61.0 mpi4py==4.1.2")
)


def install():
    INSTALL.mkdir(parents=True, exist_ok=True)
    with open(INSTALL / "install.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        install_missing()


def install_missing():
    steps = [
        ("tools", CONDA_PACKAGES, install_tools),
        ("runtime", RUNTIME_PACKAGES, install_runtime),
        ("images", IMAGE_PACKAGES, build_images),
        ("site", PIP_PACKAGES, install_site),
    ]
    missing = [
        package
        for program, package in HOST_PACKAGES.items()
        if not shutil.which(program, path=SYSTEM_PATH)
    ]
    todo = [(name, packages, step) for name, packages, step in steps if installed(name) != packages]
    if todo and running_pid():
        sys.exit("k8s-lab: the cluster is up; run `k8s-lab down` first")
    if not importlib.util.find_spec("pip"):
        missing.append("python3-pip")
    if missing or {"runtime", "images"} & {name for name, _, _ in todo}:
        apt_update()
    if missing:
        run(
            "apt-get",
            "-o",
            "DPkg::Lock::Timeout=300",
            "install",
            "-y",
            "--no-install-recommends",
            *missing,
            env={**os.environ, "DEBIAN_FRONTEND": "noninteractive"},
        )
    for name, packages, step in todo:
        started = time.monotonic()
        stamp = INSTALL / "installed" / name
        stamp.unlink(missing_ok=True)
        step()
        write(stamp, packages)
        print(f"installed {name} in {time.monotonic() - started:.0f}s", flush=True)


def installed(name):
    stamp = INSTALL / "installed" / name
    return json.loads(stamp.read_text()) if stamp.exists() else None


def apt_update():
    # `apt-get update` does not wait for its lock, whatever DPkg::Lock::Timeout says.
    for _ in range(60):
        done = subprocess.run(["apt-get", "update"], capture_output=True, text=True)
        if "Could not get lock" not in done.stderr:
            break
        time.sleep(5)
    if done.returncode:
        sys.exit(f"k8s-lab: apt-get update failed\n{done.stderr}")


def install_tools():
    if not shutil.which("micromamba"):
        sys.exit("k8s-lab: micromamba is not on PATH; install it from conda-forge")
    cache = fresh_dir(INSTALL / "mamba")
    shutil.rmtree(TOOLS, ignore_errors=True)
    run(
        "micromamba",
        "create",
        "-qy",
        "-r",
        cache,
        "-p",
        TOOLS,
        "-c",
        "conda-forge",
        *CONDA_PACKAGES,
    )
    shutil.rmtree(cache)


def unpack_debs(debs, target):
    for deb in sorted(debs.glob("*.deb")):
        run("dpkg-deb", "-x", deb, target)
    shutil.rmtree(debs)


def install_runtime():
    debs = fresh_dir(INSTALL / "debs")
    run("apt-get", "download", *RUNTIME_PACKAGES, cwd=debs)
    unpack_debs(debs, fresh_dir(RUNTIME))


def build_images():
    fresh_dir(IMAGES)
    root = fresh_dir(INSTALL / "rootfs")
    shutil.copy(RUNTIME / "bin/busybox", root)
    save_image(
        root, PAUSE_IMAGE, IMAGES / "pause.tar", {"Entrypoint": ["/busybox", "sleep", "inf"]}
    )

    # Told that nothing is installed, apt downloads the packages with all they depend on.
    root, debs = fresh_dir(root), fresh_dir(INSTALL / "debs")
    (debs / "partial").mkdir()
    run(
        "apt-get",
        "install",
        "-y",
        "--download-only",
        "--no-install-recommends",
        "-o",
        f"Dir::State::status={write(debs / 'status', '')}",
        "-o",
        f"Dir::Cache={debs}",
        "-o",
        f"Dir::Cache::archives={debs}",
        "-o",
        "Debug::NoLocking=1",
        *IMAGE_PACKAGES,
    )
    unpack_debs(debs, root)
    for unused in ("doc", "info", "locale", "man"):
        shutil.rmtree(root / "usr/share" / unused, ignore_errors=True)

    # What the packages' install scripts would have done.
    write(
        root / "etc/passwd", "root:x:0:0::/root:/bin/bash\nnobody:x:65534:65534::/tmp:/bin/false\n"
    )
    write(root / "etc/group", "root:x:0:\nnogroup:x:65534:\n")
    write(root / "etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n")
    (root / "usr/bin/awk").symlink_to("mawk")
    (root / "usr/bin/mpirun").symlink_to("mpirun.openmpi")
    (root / "usr/bin/ssh").unlink()  # Open MPI depends on it, and must do without.
    for program in (root / "bin").iterdir():
        with suppress(FileExistsError):
            (root / "usr/bin" / program.name).symlink_to(f"/bin/{program.name}")
    stdlib = f"usr/lib/python{IMAGE_PYTHON}"
    (root / stdlib / "EXTERNALLY-MANAGED").unlink()
    run("chroot", root, "/usr/bin/python3", "-m", "compileall", "-q", f"/{stdlib}")
    write(root / "usr/lib/python3/dist-packages/site.pth", "/opt/site\n")
    save_image(
        root,
        WORKLOAD_IMAGE,
        IMAGES / "workload.tar",
        {"Cmd": ["bash"], "Env": [f"PATH={SYSTEM_PATH}:/opt/site/bin", "LANG=C.UTF-8"]},
    )
    shutil.rmtree(root)


def save_image(root, name, archive, config):
    """Pack a directory as a one-layer image, in the format of `docker save`."""
    layer = archive.with_suffix(".layer")
    run("tar", "-C", root, "--numeric-owner", "-cf", layer, ".")
    documents = {
        "config.json": {
            "os": "linux",
            "architecture": run("dpkg", "--print-architecture").strip(),
            "config": config,
            "rootfs": {
                "type": "layers",
                "diff_ids": ["sha256:" + run("sha256sum", layer).split()[0]],
            },
        },
        "manifest.json": [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}],
    }
    with tarfile.open(archive, "w") as tar:
        tar.add(layer, "layer.tar")
        for filename, document in documents.items():
            data, entry = json.dumps(document).encode(), tarfile.TarInfo(filename)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    layer.unlink()


def install_site():
    fresh_dir(SITE)
    if PIP_PACKAGES:
        python = sys.executable if importlib.util.find_spec("pip") else "/usr/bin/python3"
        run(
            python,
            "-m",
            "pip",
            "install",
            "--target",
            SITE,
            "--python-version",
            IMAGE_PYTHON,
            "--only-binary=:all:",
            *PIP_PACKAGES,
        )
    for script in SITE.glob("bin/*"):  # pip named the host's interpreter in these
        script.write_bytes(re.sub(rb"\A#!.*python.*", b"#!/usr/bin/python3", script.read_bytes()))
