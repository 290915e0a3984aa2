"""A namespace as one listing of each kind shows it, from which many jobs can be assessed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trainctl_k8s.client.api import Api, ApiError
from trainctl_k8s.client.kinds import POD, Json, Kind, dig

_LONGEST_SELECTOR = 4000  # Proxies refuse a long URL.


class Listings(Api):
    """A client that lists a kind when first asked about it, and answers from that ever after.

    So kinds are read in the order that one job's assessment needs. Where the user may not list
    one, the server is asked for each object.
    """

    def __init__(self, api: Api, pod_selector: str, jobs: Sequence[str]) -> None:
        vars(self).update(vars(api))  # The same connection, with no second login.
        self._live = api
        named = pod_selector.replace("={}", f" in ({','.join(jobs)})")
        self._pods = named if len(named) < _LONGEST_SELECTOR else pod_selector.replace("={}", "")
        self._listed: dict[Kind, dict[str, Json] | ApiError] = {}
        self._indexes: dict[tuple[Kind, tuple[str, ...]], dict[Any, list[Json]]] = {}

    def now(self) -> float:
        return self._live.now()

    def get(self, kind: Kind, name: str) -> Json | None:
        listed = self._all(kind)
        if not isinstance(listed, ApiError):
            return listed.get(name)
        return None if listed.status == 404 else self._live.get(kind, name)

    def listing(self, kind: Kind, *, metadata_only: bool = False, **query: Any) -> Json:
        listed = self._all(kind)
        if isinstance(listed, ApiError):
            raise listed
        (path, value), *others = _conditions(query)
        if (kind, path) not in self._indexes:
            index = self._indexes[kind, path] = {}
            for item in listed.values():
                index.setdefault(dig(item, *path), []).append(item)
        found = self._indexes[kind, path].get(value, ())
        items = [item for item in found if all(dig(item, *at) == it for at, it in others)]
        return {"items": items, "metadata": {"resourceVersion": ""}}

    def _all(self, kind: Kind) -> dict[str, Json] | ApiError:
        if kind not in self._listed:
            try:
                items = self._live.items(kind, labelSelector=self._pods if kind == POD else None)
            except ApiError as error:
                self._listed[kind] = error
            else:  # A list does not say each item's kind, as a `get` does.
                whole = (kind.new(**item) for item in items)
                self._listed[kind] = {item["metadata"]["name"]: item for item in whole}
        return self._listed[kind]


def _conditions(query: Json) -> list[tuple[tuple[str, ...], str]]:
    """The path and value of each `KEY=VALUE` in a query's selectors."""

    def terms(selector: str) -> list[list[str]]:
        return [term.split("=", 1) for term in query.get(selector, "").split(",") if term]

    return [
        *((("metadata", "labels", key), value) for key, value in terms("labelSelector")),
        *((tuple(key.split(".")), value) for key, value in terms("fieldSelector")),
    ]
