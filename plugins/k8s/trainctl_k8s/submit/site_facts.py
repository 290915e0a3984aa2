"""What `run` discovers about the cluster, for hooks. Offline or when forbidden, it is empty."""

from __future__ import annotations

from collections.abc import Mapping

from trainctl import Site


def node_labels(site: Site) -> Mapping[str, str | None]:
    """The labels that all candidate nodes have; the value is None where it differs among them.

    Candidates are the nodes that the option `node_selector` and the `NodeSelector` and required
    `NodeAffinity` pieces in `Machine.pieces` select.
    """
    return dict(site.facts.get("node_labels", {}))


def claim_drivers(site: Site) -> Mapping[str, str]:
    """The CSI driver behind each of the namespace's claims, where that could be learnt."""
    return dict(site.facts.get("claim_drivers", {}))
