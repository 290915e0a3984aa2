"""How a pod gets its GPU NICs: the host's network, annotations, or a DRA claim."""

from __future__ import annotations

import json
from collections.abc import Iterator

from trainctl import Context, Piece, Problem
from trainctl_gke_a4x.machines import Hardware
from trainctl_gke_a4x.options import Network, gke_options
from trainctl_k8s import DeviceClaim, HostAccess, KubernetesOptions, Metadata

_CLAIM = "rdma"


def attachment(ctx: Context, hardware: Hardware) -> Network:
    implied: Network = "host" if ctx.options["host_network"] else hardware.attachments[0]
    return gke_options(ctx.options).network or implied


def problems(ctx: Context, hardware: Hardware) -> Iterator[Problem]:
    network, networks = attachment(ctx, hardware), gke_options(ctx.options).networks
    kubernetes = ctx.options.of(KubernetesOptions)
    if network not in hardware.attachments:
        yield Problem(
            f"{hardware.title} cannot have `network: {network}`; "
            f"choose {' or '.join(hardware.attachments)}"
        )
    elif kubernetes.host_network and network != "host":
        yield Problem(
            f"a pod on the host's network cannot be given NICs by `network: {network}`; "
            "leave out one of the options network and host_network"
        )
    elif _CLAIM in kubernetes.device_claims and network != "dra":
        yield Problem(f"device_claims.{_CLAIM} claims the NICs, so set the option network to dra")
    elif networks is not None and network != "annotations":
        yield Problem("the option networks needs `network: annotations`")
    elif networks is not None and len(networks) != len(hardware.networks):
        yield Problem(
            f"the option networks has {len(networks)} names, and {hardware.title} needs "
            f"{len(hardware.networks)}, in place of {', '.join(hardware.networks)}"
        )


def pieces(ctx: Context, hardware: Hardware) -> Iterator[Piece]:
    options, network = gke_options(ctx.options), attachment(ctx, hardware)
    usually_privileged = network == "host" or hardware.privileged
    yield HostAccess(
        network=network == "host",
        privileged=usually_privileged if options.privileged is None else options.privileged,
        ipc=hardware.host_ipc if options.host_ipc is None else options.host_ipc,
    )
    if network == "dra":
        yield DeviceClaim(_CLAIM, "mrdma.google.com", hardware.rdma_nics)
    if network == "annotations":
        names = ("default", *(options.networks or hardware.networks))
        interfaces = [{"interfaceName": f"eth{i}", "network": n} for i, n in enumerate(names)]
        annotations = {
            "networking.gke.io/default-interface": "eth0",
            "networking.gke.io/interfaces": json.dumps(interfaces),
        }
        yield Metadata(on="pod", annotations=annotations)
