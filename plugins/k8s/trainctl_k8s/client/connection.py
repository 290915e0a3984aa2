"""The kubeconfig, read by the official client, and the connections that it describes."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any

import attrs

from trainctl import TrainctlError, UnreachableError

IN_CLUSTER = "in-cluster"
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@attrs.frozen
class Connection:
    """The server and credentials of one context, with a pool of sockets to it."""

    context: str
    namespace: str
    configuration: Any
    pool: Any
    proxy: Any = None
    """The proxy's URL as urllib3 parses it, unless the server is reached directly."""
    login_error: str = ""
    """What a failing credential plugin said, which the client would only log."""

    @property
    def server(self) -> str:
        return str(self.configuration.host)

    def headers(self) -> dict[str, str]:
        tokens = self.configuration.auth_settings().values()
        return {"user-agent": "trainctl", **{t["key"]: t["value"] for t in tokens if t["value"]}}


class _Complaints(logging.Handler):
    """A log handler that keeps the last error of the official client."""

    text = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.text = record.getMessage()


def connect(context: str | None) -> Connection:
    """Contacts nothing, and never falls back to localhost or a pod's token as the client does."""
    path = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    files = [file for file in map(os.path.expanduser, path.split(os.pathsep)) if _has_text(file)]
    if not files and context != IN_CLUSTER:
        raise TrainctlError(
            f"there is no kubeconfig at {path}. Set KUBECONFIG or log in to the cluster; "
            f"inside a pod, set the option context to {IN_CLUSTER}"
        )
    from kubernetes import client, config

    configuration, complaints = client.Configuration(), _Complaints(logging.ERROR)
    logging.root.addHandler(complaints)
    try:
        if context == IN_CLUSTER:
            config.load_incluster_config(configuration)
            name, namespace = IN_CLUSTER, _POD_NAMESPACE.read_text().strip()
        else:
            name, namespace = _load(os.pathsep.join(files), context, configuration)
        configuration.connection_pool_maxsize = 32
        # Release 35 of the client reads this, and then discards it.
        configuration.no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        pool, proxy = _route(configuration)
    except TrainctlError:
        raise
    except Exception as error:  # a damaged file raises all kinds
        # YAML's message would quote the line, which may hold a token.
        reason = getattr(error, "problem", None) or error
        raise UnreachableError(f"cannot use the kubeconfig {path}: {reason}") from None
    finally:
        logging.root.removeHandler(complaints)
    return Connection(name, namespace, configuration, pool, proxy, complaints.text)


def _route(configuration: Any) -> tuple[Any, Any]:
    """The pool of sockets, and the proxy through which they go."""
    from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

    from kubernetes.client.rest import RESTClientObject
    from urllib3.util import parse_url

    proxy = parse_url(configuration.proxy or "")
    server = parse_url(configuration.host).netloc or ""
    if proxy_bypass_environment(server, {"no": configuration.no_proxy or ""}):
        configuration.proxy = None
    if not configuration.proxy or proxy.scheme not in ("socks5", "socks5h"):
        pool = RESTClientObject(configuration).pool_manager
        return pool, pool.proxy

    from urllib3.contrib.socks import SOCKSProxyManager

    # As with kubectl, the proxy resolves the server's name, which may be known only behind it.
    proxy, configuration.proxy = proxy._replace(scheme="socks5h", port=proxy.port or 1080), None
    settings = RESTClientObject(configuration).pool_manager.connection_pool_kw
    return SOCKSProxyManager(proxy.url, **settings), proxy


def _has_text(file: str) -> bool:
    return os.path.isfile(file) and os.path.getsize(file) > 0


def _load(path: str, context: str | None, configuration: Any) -> tuple[str, str]:
    from kubernetes.config import kube_config

    merger = kube_config.KubeConfigMerger(path)
    known = [entry["name"] for entry in merger.config.safe_get("contexts") or ()]
    name = context or merger.config.safe_get("current-context")
    if name not in known:
        missing = f"no context {name!r}" if name else "no current context"
        raise TrainctlError(
            f"the kubeconfig {path} has {missing}; set KUBECONFIG, or set the option context "
            f"to one of: {', '.join(known) or 'none'}"
        )
    loader = kube_config.KubeConfigLoader(
        merger.config, name, config_base_path=None, config_persister=merger.save_changes
    )
    configuration.host = ""
    loader.load_and_set(configuration)
    if not configuration.host:
        raise TrainctlError(f"the context {name} of the kubeconfig {path} names no server")
    return name, loader.current_context["context"].get("namespace") or "default"
