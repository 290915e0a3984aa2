"""A job's pods. They are listed for one look, and watched while the job is followed."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from trainctl import TrainctlError
from trainctl_k8s.client.api import Api, ApiError
from trainctl_k8s.client.kinds import POD, Json
from trainctl_k8s.run.pod_state import Pod

Listener = Callable[[Pod, bool], None]
"""Called with each state of a pod, and whether it is the pod's last."""

_WATCH_SECONDS = 30
_UNUSED_SECONDS = 30
_FRESH_SECONDS = 5
_PAUSE_SECONDS = 2


class _Listing(NamedTuple):
    """The pods by uid, as of one version."""

    pods: dict[str, Pod]
    version: str
    taken: float


class PodWatch:
    """The pods of one selector. Following them costs one listing, and then only their changes."""

    def __init__(self, api: Api, selector: str, read: Callable[[Json], Pod]) -> None:
        self._api = api
        self._selector = selector
        self._read = read
        self._lock = threading.RLock()
        self._listing: _Listing | None = None
        self._listeners: list[Listener] = []
        self._watched: dict[str, Pod] = {}
        self._wanted_until = 0.0
        self._is_running = False
        self._is_current = False
        self.trouble: TrainctlError | None = None
        """Why the pods cannot be followed at present."""

    def listed(self) -> list[Pod]:
        """As the server has them now, oldest first."""
        listing = self._list()
        with self._lock:
            self._listing = None if self._is_running else listing
        return _oldest_first(listing.pods)

    def watched(self) -> list[Pod] | None:
        """The same, a moment behind; None unless a watch is up to date."""
        with self._lock:
            return _oldest_first(self._watched) if self._is_current else None

    def keep_watching(self) -> None:
        """For a while, or for as long as there is a listener."""
        with self._lock:
            self._wanted_until = time.monotonic() + _UNUSED_SECONDS
            if self._is_running:
                return
            listing, self._listing, self._is_running = self._listing, None, True
            is_fresh = listing and time.monotonic() - listing.taken < _FRESH_SECONDS
            version = self._adopt(listing) if listing and is_fresh else None
            threading.Thread(target=self._run, args=(version,), daemon=True).start()

    def add(self, listener: Listener) -> None:
        with self._lock:
            self._listeners.append(listener)
            for pod in self._watched.values():
                listener(pod, False)
            self.keep_watching()

    def remove(self, listener: Listener) -> None:
        with self._lock:
            self._listeners.remove(listener)

    def _list(self) -> _Listing:
        pods, version = dict[str, Pod](), ""
        for page in self._api.pages(POD, labelSelector=self._selector):
            pods |= {pod.uid: pod for pod in map(self._read, page.pop("items") or ())}
            version = page["metadata"]["resourceVersion"]
        return _Listing(pods, version, time.monotonic())

    def _run(self, version: str | None) -> None:
        while self._is_wanted():
            began = time.monotonic()
            try:
                version = self._watch(version or self._adopt(self._list()))
            except (TrainctlError, ValueError) as error:
                # Without the right to watch, this loop lists the pods at each turn.
                if not (isinstance(error, ApiError) and error.forbidden and self._is_current):
                    self.trouble, self._is_current = TrainctlError(str(error)), False
                version = None
            time.sleep(max(_PAUSE_SECONDS - (time.monotonic() - began), 0))

    def _is_wanted(self) -> bool:
        with self._lock:
            if not self._listeners and time.monotonic() > self._wanted_until:
                self._is_running, self._is_current, self._watched = False, False, {}
            return self._is_running

    def _adopt(self, listing: _Listing) -> str:
        with self._lock:
            for uid in self._watched.keys() - listing.pods.keys():
                self._note(self._watched[uid], gone=True)
            for pod in listing.pods.values():
                self._note(pod, gone=False)
            self.trouble, self._is_current = None, True
        return listing.version

    def _watch(self, version: str) -> str | None:
        """Gives the version from which to go on, unless the server no longer has it."""
        query: Json = {"labelSelector": self._selector, "resourceVersion": version, "watch": True}
        for batch in self._api.lines(
            "watch", POD, timeoutSeconds=_WATCH_SECONDS, allowWatchBookmarks=True, **query
        ):
            for change in map(json.loads, batch):
                if change["type"] == "ERROR":
                    return None
                version = change["object"]["metadata"]["resourceVersion"]
                if change["type"] != "BOOKMARK":
                    self._note(self._read(change["object"]), gone=change["type"] == "DELETED")
        return version

    def _note(self, pod: Pod, *, gone: bool) -> None:
        with self._lock:
            self._watched[pod.uid] = pod
            if gone:
                del self._watched[pod.uid]
            for listener in self._listeners:
                listener(pod, gone)


def _oldest_first(pods: dict[str, Pod]) -> list[Pod]:
    return sorted(pods.values(), key=lambda pod: pod.item["metadata"]["creationTimestamp"])
