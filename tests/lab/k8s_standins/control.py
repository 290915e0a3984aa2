"""The loop under every stand-in controller.

Watches only say what to look at. Each pass reads from the API server, so no cache can be stale.
"""

import http.client
import logging
import threading
import time

from .api import ApiError
from .objects import controller_of

log = logging.getLogger(__name__)


def start(function, *args):
    threading.Thread(target=function, args=args, daemon=True).start()


def key_of(item):
    return item["metadata"].get("namespace"), item["metadata"]["name"]


class Controller:
    """Calls `reconcile(api, object)` on changes. It may return the seconds until its next pass."""

    def __init__(self, api, kind, reconcile, labels="", name="", sees_deletion=False):
        self._api, self._kind, self._reconcile = api, kind, reconcile
        self._labels, self._name, self._sees_deletion = labels, name, sees_deletion
        self._due, self._failures = {}, {}
        self._changed = threading.Condition()
        start(self._work)
        self.watch(
            kind, lambda item: [key_of(item)], labels, f"metadata.name={name}" if name else ""
        )

    def watch(self, kind, to_keys, labels="", fields=""):
        start(self._follow, kind, to_keys, {"labelSelector": labels, "fieldSelector": fields})
        return self

    def owns(self, kind, labels=""):
        def to_keys(item):
            owner = controller_of(item)
            mine = owner and owner["kind"] == self._kind.name
            return [(item["metadata"]["namespace"], owner["name"])] if mine else []

        return self.watch(kind, to_keys, labels)

    def depends_on(self, kind):
        """Look again at every object in the namespace where one of this kind has changed."""
        return self.watch(kind, lambda item: self._keys(item["metadata"].get("namespace")))

    def _keys(self, namespace=None):
        if self._name:
            return [(None, self._name)]
        return [key_of(item) for item in self._api.list(self._kind, namespace, self._labels)]

    def _enqueue(self, keys, delay=0):
        due = time.monotonic() + delay
        with self._changed:
            for key in keys:
                self._due[key] = min(due, self._due.get(key, due))
            self._changed.notify()

    def _follow(self, kind, to_keys, selectors):
        version = ""
        while True:
            try:
                if not version:  # changes may have been missed
                    version = self._api.version(kind)
                    self._enqueue(self._keys())
                for event, item in self._api.watch(kind, version, **selectors):
                    if event != "BOOKMARK":
                        self._enqueue(to_keys(item))
                    version = item["metadata"]["resourceVersion"]
            except (ApiError, OSError, ValueError, http.client.HTTPException) as error:
                log.info("watch of %s ended: %s", kind.plural, error)
                version = ""
                time.sleep(0.5)

    def _next(self):
        with self._changed:
            while True:
                key = min(self._due, key=self._due.get, default=None)
                wait = None if key is None else self._due[key] - time.monotonic()
                if key is not None and wait <= 0:
                    del self._due[key]
                    return key
                self._changed.wait(wait)

    def _work(self):
        while True:
            key = self._next()
            try:
                item = self._api.get(self._kind, *key)
                wanted = item and (
                    self._sees_deletion or "deletionTimestamp" not in item["metadata"]
                )
                delay = self._reconcile(self._api, item) if wanted else None
                self._failures.pop(key, None)
            except Exception as error:
                if "because it is being terminated" in str(error):
                    self._failures.pop(key, None)
                    continue  # the object is about to go with its namespace
                failures = self._failures[key] = self._failures.get(key, 0) + 1
                delay = min(0.05 * 2 ** min(failures, 10), 10)
                log.warning(
                    "%s %s: %s",
                    self._kind.name,
                    key,
                    error,
                    exc_info=not isinstance(error, ApiError),
                )
            if delay is not None:
                self._enqueue([key], max(delay, 0))
