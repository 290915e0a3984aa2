"""A stand-in for a node with AMD GPUs: device files, and an `amd-smi`."""

import shutil
from pathlib import Path


def make_node(root, gpus=4):
    """The variables under which a job finds the stand-ins. `root/bin` has `amd-smi`."""
    (root / "dev/dri").mkdir(parents=True)
    (root / "dev/kfd").touch()
    for number in range(gpus):
        (root / f"dev/dri/renderD{128 + number}").touch()
    (root / "bin").mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("amd-smi"), root / "bin")
    return {"TRAINCTL_DEVICE_ROOT": str(root)}
