"""The steps and the wrapper, run as the agent runs them."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from gke.facts import A4, A4X, MAX, MEGA, ULTRA
from gke.rendering import planned
from trainctl.bake import dockerfile

STAND_INS = Path(__file__).with_name("standins")


def bash(script, *args, **env):
    command = ["bash", "-eo", "pipefail", "-c", script, "-", *args]
    return subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)


def step(plan, name):
    return next(item.run for item in plan.steps["setup_network"] if item.name == name)


@pytest.mark.parametrize(
    ("machine", "options", "nics", "tuner"),
    [
        (A4X, {}, "eth0,eth1", "from-script"),
        (A4X, {"network": "dra", "nccl_tuner_config": "/my tuner"}, "eth0", "/my tuner"),
        (A4, {}, "eth0,eth1", "/usr/local/gib/configs/tuner_config_a4.txtpb"),
        (ULTRA, {}, "eth0,eth1", "/usr/local/gib/configs/tuner_config_a3u.txtpb"),
        (ULTRA, {"nccl_tuner_config": "none"}, "eth0,eth1", "from-script"),
        (MAX, {}, "eth0", "from-script"),
        (MEGA, {}, "from-script", "from-script"),
    ],
)
def test_the_machines_settings_follow_the_vendors_script(tmp_path, machine, options, nics, tuner):
    script = tmp_path / "set $env.sh"
    script.write_text(
        "false | cat\nexport NCCL_SOCKET_IFNAME=from-script NCCL_TUNER_CONFIG_PATH=from-script\n"
    )
    run = step(planned(machine, nccl_env_script=str(script), **options), "gke.nccl_env")
    done = bash(run + 'echo "$NCCL_SOCKET_IFNAME|$NCCL_TUNER_CONFIG_PATH"')
    assert done.stdout == f"{nics}|{tuner}\n"


def test_a_missing_or_broken_script_fails_the_step(tmp_path):
    script = tmp_path / "env.sh"
    run = step(planned(A4, nccl_plugin="host", nccl_env_script=str(script)), "gke.nccl_env")
    done = bash(run)
    assert done.returncode and "installer DaemonSet" in done.stderr
    script.write_text("if then\n")
    assert bash(run).returncode


@pytest.mark.parametrize(
    ("machine", "options", "nodes"),
    [(MAX, {}, "0011"), (A4, {}, "00001111"), (MEGA, {"gpus_per_numa_node": 2}, "00112233")],
)
def test_workers_are_bound_to_their_gpus_numa_node(machine, options, nodes):
    (wrapper,) = planned(machine, **options).wrappers
    path = f"{STAND_INS}/bin:{os.environ['PATH']}"
    for rank, node in enumerate(nodes):
        done = bash(wrapper.run, "printenv", "BOUND", LOCAL_RANK=str(rank), PATH=path)
        assert done.stdout == f"--cpunodebind={node} --membind={node}\n"


def test_a_worker_that_cannot_be_bound_still_runs():
    run = "numactl() { return 1; }\n" + planned(A4).wrappers[0].run
    done = bash(run, "sh", "-c", "exit 7", LOCAL_RANK="5")
    assert done.returncode == 7 and "unbound" in done.stderr


def test_binding_is_outside_the_profiler_and_only_for_ranked_workers():
    def wrappers(machine, keys):
        return [wrapper.name for wrapper in planned(machine, keys).wrappers]

    assert wrappers(A4X, {"profile": "nsys"}) == ["gke.numa", "core.profile"]
    assert not wrappers(A4X, {"launcher": "none"})
    assert not wrappers(A4X, {"procs_per_node": 1})
    assert not wrappers(MEGA, {})


# Two signed repositories of empty packages, laid out as the vendors' are.
REPOSITORIES = r"""
export GNUPGHOME=/tmp/keys
mkdir -m 700 "$GNUPGHOME"
gpg --batch --quiet --passphrase '' --quick-generate-key test@example.invalid ed25519
arch=$(dpkg --print-architecture)
package() {
  mkdir -p "/tmp/$1/DEBIAN" "$3"
  printf 'Package: %s\nVersion: %s\nArchitecture: all\nMaintainer: t\nDescription: t\n' "$1" "$2" \
    >"/tmp/$1/DEBIAN/control"
  dpkg-deb --build "/tmp/$1" "$3/$1.deb" >/dev/null
}
sum() { echo "$(sha256sum <"$1" | cut -c -64) $(stat -c %s "$1")"; }
index() {
  for deb in *.deb; do
    dpkg-deb --field "$deb"
    printf "Filename: $deb\nSHA256: %s\nSize: %s\n\n" $(sum "$deb")
  done
}
sign() { printf 'Date: %s\nSHA256:\n %s %s\n' "$(date -Ru)" "$(sum "$1")" "$1" | gpg --clearsign; }

package libnccl2 1 /tmp/old
dpkg --install /tmp/old/libnccl2.deb
apt-mark hold libnccl2
rm -rf /etc/apt/sources.list /etc/apt/sources.list.d/*
printf 'ID=ubuntu\nVERSION_ID="24.04"\n' >/etc/os-release

doca=/srv/doca/3.1.0/ubuntu24.04/$([ "$arch" = arm64 ] && echo arm64-sbsa || echo x86_64)
package doca-ofed-userspace 3.1 "$doca"
package libnccl2 2 "$doca"
(cd "$doca"; index >Packages; sign Packages >InRelease)
gpg --armor --export >/srv/doca/GPG-KEY-Mellanox.pub

package nccl-gib-plugins 1.1.2 /srv/gib
list=main/binary-$arch/Packages
mkdir -p /srv/gib/doc "/srv/gib/dists/gpudirect-gib-apt/${list%/*}"
(cd /srv/gib; index >"dists/gpudirect-gib-apt/$list"; cd dists/*; sign "$list" >InRelease)
gpg --export >/srv/gib/doc/apt-key.gpg
gpgconf --kill all
"""
# A copy of this machine that has no network and is thrown away.
IN_A_COPY = """
mount -t tmpfs tmpfs "$1"
mkdir "$1"/{upper,work,root}
mount -t overlay overlay -o "lowerdir=/,upperdir=$1/upper,workdir=$1/work" "$1/root"
mount --rbind /dev "$1/root/dev"
exec chroot "$1/root" env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin bash -eo pipefail -c "$2"
"""


@pytest.mark.cluster
def test_the_baked_image_gets_doca_and_gib_for_its_own_os_from_real_apt(tmp_path):
    from bake.dockerfiles import as_script

    if os.geteuid() or not all(map(shutil.which, ("apt-get", "gpg", "curl", "unshare"))):
        pytest.skip("needs root, apt, gpg, curl and unshare")
    mirrors = {"doca_repository": "file:///srv/doca", "gib_repository": "file:///srv/gib/"}
    script = REPOSITORIES + as_script(dockerfile(planned(MAX, **mirrors)))
    script += "TRAINCTL_CODE_DIR=/tmp bash -e /opt/trainctl/baked/*\n"
    script += "dpkg-query --show doca-ofed-userspace libnccl2 nccl-gib-plugins\n"
    command = ["unshare", "--mount", "--net", "bash", "-ec", IN_A_COPY, "-", tmp_path, script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("doca-ofed-userspace\t3.1\nlibnccl2\t2\nnccl-gib-plugins\t1.1.2\n")
