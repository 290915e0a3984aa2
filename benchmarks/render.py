"""Rendering the 64-node Llama example, against TorchX's Kubernetes dry run of 64 nodes."""

from __future__ import annotations

from common import BIN, PEERS_BIN, ROOT, Figure, medians, sandbox, show, timed

RECIPE = ROOT / "examples" / "llama31-405b" / "trainctl.yaml"


def measure() -> list[Figure]:
    ours = [str(BIN / "trainctl"), "render", str(RECIPE), "-o", "queue=a4x-max"]
    # Without an empty workspace, TorchX would first build an image with Docker.
    theirs = [str(PEERS_BIN / "torchx"), "run", "--dryrun", "--workspace=", "-s", "kubernetes"]
    theirs += ["-cfg", "queue=a4x-max", "dist.ddp", "-j", "64x4", "--gpu", "4"]
    theirs += ["--image", "nvcr.io/nvidia/nemo:26.06.01", "--script", "run_script.py"]
    with sandbox() as box:
        box.env["DOCKER_HOST"] = f"unix://{box.root}/no-docker"
        trainctl, torchx = medians(lambda: timed(ours, box), lambda: timed(theirs, box))
    detail = f"{trainctl:.2f} s against {torchx:.2f} s"
    return [Figure("render 64 GKE nodes / TorchX's dry run", trainctl / torchx, 0.4, detail=detail)]


if __name__ == "__main__":
    show(measure())
