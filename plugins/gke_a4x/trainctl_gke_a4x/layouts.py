"""Google's NCCL plugins, as data: their images, and where each way of installing puts them."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from trainctl_gke_a4x.options import PluginSource
from trainctl_k8s import Volume

REGISTRY = "us-docker.pkg.dev/gce-ai-infra"
DRIVER_LIBRARIES = "/usr/local/nvidia/lib64"
DRIVER = Volume(
    "gke-driver", {"hostPath": {"path": "/home/kubernetes/bin/nvidia"}}, "/usr/local/nvidia"
)
_COMPAT_LIBRARIES = "/usr/local/cuda/compat/lib"


@attrs.frozen(kw_only=True)
class Layout:
    """One way in which a plugin reaches the job's container."""

    libraries: tuple[str, ...]
    """Put in front of the image's library path."""
    volumes: tuple[Volume, ...] = ()
    copied_from: str | None = None
    """The folder of the installer's image that an init container copies into the first volume."""
    script: str | None = None
    """The vendor's environment script."""
    env: Mapping[str, str] = attrs.Factory(dict)


Layouts = Mapping[PluginSource, Layout]

_GIB = "/usr/local/gib"
_GIB_IN_IMAGE = Layout(
    libraries=(_COMPAT_LIBRARIES, f"{_GIB}/lib64", DRIVER_LIBRARIES),
    script=f"{_GIB}/scripts/set_nccl_env.sh",
)
GIB: Layouts = {
    "pod": attrs.evolve(
        _GIB_IN_IMAGE,
        volumes=(Volume("gke-nccl", {"emptyDir": {}}, _GIB),),
        copied_from="/var/lib/gib",
    ),
    "host": attrs.evolve(
        _GIB_IN_IMAGE,
        volumes=(
            Volume("gke-nccl", {"hostPath": {"path": "/home/kubernetes/bin/gib"}}, _GIB),
            DRIVER,
        ),
    ),
    "image": _GIB_IN_IMAGE,
}

# From gIB 1.1.2 the package configures NCCL itself, so there is no script.
GIB_WITH_DOCA: Layouts = {
    "apt": Layout(
        libraries=(
            _COMPAT_LIBRARIES,
            "/usr/lib/aarch64-linux-gnu",
            "/usr/lib/aarch64-linux-gnu/libibverbs",
            "/usr/lib/libibverbs",
            "/usr/local/nccl-plugin/lib64",
            DRIVER_LIBRARIES,
        ),
        volumes=(DRIVER,),
    ),
    "image": Layout(libraries=(DRIVER_LIBRARIES, f"{_GIB}/lib64"), volumes=(DRIVER,)),
}


def _tcpxo(folder: str, *volumes: Volume, copied_from: str | None = None) -> Layout:
    apertures = "/dev/aperture_devices"
    return Layout(
        libraries=tuple(dict.fromkeys((folder, DRIVER_LIBRARIES))),
        volumes=(
            *volumes,
            DRIVER,
            Volume("gke-apertures", {"hostPath": {"path": apertures}}, apertures),
        ),
        copied_from=copied_from,
        script=f"{folder}/nccl-env-profile.sh",
        env={"NCCL_LIB_DIR": folder, "NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY": apertures},
    )


TCPXO: Layouts = {
    "pod": _tcpxo(
        "/usr/local/nccl-plugin/lib64",
        Volume("gke-nccl", {"emptyDir": {}}, "/usr/local/nccl-plugin"),
        copied_from="/var/lib/tcpxo",
    ),
    "host": _tcpxo(DRIVER_LIBRARIES),
}

RXDM_IMAGE = f"{REGISTRY}/gpudirect-tcpxo/tcpgpudmarxd-dev"
RXDM_FOR_PLUGIN = {
    "v1.0.3": "v1.0.9",
    "v1.0.12": "v1.0.18",
    "v1.0.14": "v1.0.20",
    "v1.0.15": "v1.0.21",
}
RXDM_ARGS = ("--num_hops=2",)
OLDER_RXDM_ARGS = {
    "v1.0.9": (*RXDM_ARGS, "--num_nics=8", "--uid=", "--alsologtostderr"),
    "v1.0.18": (*RXDM_ARGS, "--num_nics=8"),
}
INSTALLER_ARGS = ("install", "--install-nccl")
OLDER_INSTALLER_ARGS = {"v1.0.3": (*INSTALLER_ARGS, "--nccl-buildtype=221")}

TCPXO_CHECKED = {
    "NCCL_ALGO": None,
    "NCCL_PROTO": "Simple,LL128",
    "NCCL_CROSS_NIC": "0",
    "NCCL_MIN_NCHANNELS": "4",
    "NCCL_BUFFSIZE": "8388608",
    "NCCL_NET_GDR_LEVEL": "PIX",
    "NCCL_NVLSTREE_MAX_CHUNKSIZE": "131072",
    "NCCL_P2P_NET_CHUNKSIZE": "524288",
    "NCCL_P2P_PCI_CHUNKSIZE": "524288",
    "NCCL_P2P_NVL_CHUNKSIZE": "1048576",
}
"""What v1.0.15 expects. Only for warnings: the values in use come from the vendor's script."""
