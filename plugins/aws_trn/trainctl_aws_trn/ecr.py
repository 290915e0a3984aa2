"""Docker on a Slurm node has to log in to ECR before it can pull. Kubernetes nodes do not."""

from __future__ import annotations

import re
from collections.abc import Iterator

from trainctl import Context, Piece
from trainctl_aws_trn.scripts import script
from trainctl_slurm import SlurmPiece

_REGISTRY = re.compile(r"(\d{12}\.dkr\.ecr(?:-fips)?\.([a-z0-9-]+)\.amazonaws\.com(?:\.cn)?)/")


def pieces(ctx: Context) -> Iterator[Piece]:
    if ctx.options.get("container") == "docker" and (found := _REGISTRY.match(ctx.job.image or "")):
        yield SlurmPiece(node_setup=script("ecr", registry=found[1], region=found[2]))
