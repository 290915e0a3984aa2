"""Requests to the API server: JSON in and out, each with a timeout, and errors in plain words.

The client's generated classes are passed by, because they take seconds to import and their
handling of logs, patches and timeouts differs from one release to the next.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

from trainctl import TrainctlError, UnreachableError
from trainctl_k8s.client.connection import Connection, connect
from trainctl_k8s.client.kinds import Json, Kind, dig

CONNECT_SECONDS = 10
READ_SECONDS = 40
_PAUSES = (0.3, 1.5)
_THROTTLED_SECONDS = 60
_PAGE = 500
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"


class ApiError(TrainctlError):
    """A request that the API server refused."""

    def __init__(
        self, status: int, message: str, *, forbidden: bool = False, said: str = ""
    ) -> None:
        super().__init__(message)
        self.said = said
        """The server's own words, which are all that tells some refusals apart."""
        self.status = status
        self.forbidden = forbidden
        """By RBAC. Admission answers 403 too."""


class Api:
    """A client of one namespace of one cluster. Threads may share it."""

    def __init__(self, context: str | None, namespace: str | None) -> None:
        self.connection = connect(context)
        self.namespace = namespace or self.connection.namespace
        self._reloading = threading.Lock()
        self._clock_offset = 0.0

    def now(self) -> float:
        """By the server's clock, with which the times in objects must be compared."""
        return time.time() + self._clock_offset

    def get(self, kind: Kind, name: str) -> Json | None:
        with _unless_missing():
            return self._json("get", kind, name)
        return None

    def listing(self, kind: Kind, *, metadata_only: bool = False, **query: Any) -> Json:
        headers = {"accept-encoding": "gzip"} | (
            {"accept": _METADATA_ONLY} if metadata_only else {}
        )
        return self._json("list", kind, query=query, headers=headers)

    def items(self, kind: Kind, **query: Any) -> list[Json]:
        return list(self.listing(kind, **query)["items"] or ())

    def pages(self, kind: Kind, **query: Any) -> Iterator[Json]:
        """A listing in parts, all of one version, so that none need be held whole."""
        page = self.listing(kind, limit=_PAGE, **query)
        while rest := page["metadata"].get("continue"):
            yield page
            page = self.listing(kind, limit=_PAGE, **query, **{"continue": rest})
        yield page

    def warnings_about(self, kind: Kind, body: Json) -> list[str]:
        """What admission would warn of, by a dry run."""
        response = self._send("create", kind, "", body, {"dryRun": "All"}, {}, stream=False)
        quoted = (text.partition(" - ")[2] for text in response.headers.getlist("warning"))
        return [text[1:-1].replace('\\"', '"') for text in quoted]

    def create(self, kind: Kind, body: Json, *, dry_run: bool = False) -> Json:
        """Names are unique to a run, so one that is taken means that a lost request got through."""
        query = {"fieldValidation": "Strict", "dryRun": "All" if dry_run else None}
        try:
            return self._json("create", kind, body=body, query=query)
        except ApiError as error:
            found = self._namesake(kind, body) if error.status == 409 else None
            if found is None or not _same_run(found, body):
                raise
            return found

    def patch(self, kind: Kind, name: str, patch: Json) -> None:
        headers = {"content-type": "application/merge-patch+json"}
        self._json("patch", kind, name, body=patch, headers=headers)

    def delete(self, kind: Kind, name: str, grace: int | None = None) -> None:
        # Without a policy, a Job would leave its pods running.
        body = {"propagationPolicy": "Background", "gracePeriodSeconds": grace}
        with _unless_missing():
            self._json("delete", kind, name, body=body)

    def lines(self, verb: str, kind: Kind, name: str = "", **query: Any) -> Iterator[list[bytes]]:
        """A log or a watch, in batches of whole lines as they arrive."""
        import urllib3

        response, rest = self._send(verb, kind, name, None, query, {}, stream=True), b""
        try:
            for chunk in response.stream(1 << 16):
                *lines, rest = (rest + chunk).split(b"\n")
                yield lines
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise self._unreachable(error) from None
        finally:
            response.close()
            response.release_conn()

    def url(self, kind: Kind, name: str, query: Json) -> str:
        root = f"/apis/{kind.api_version}" if kind.group else f"/api/{kind.api_version}"
        scope = f"/namespaces/{self.namespace}" if kind.namespaced else ""
        given = {k: "true" if v is True else v for k, v in query.items() if v not in (None, False)}
        path = f"{root}{scope}/{kind.plural}/{name}".rstrip("/")
        return f"{self.connection.server}{path}?{urlencode(given, doseq=True)}".rstrip("?")

    def reload(self, stale: Connection) -> None:
        """Read the kubeconfig again: the client never renews certificates, nor every token."""
        with self._reloading, contextlib.suppress(TrainctlError):
            if self.connection is stale and (new := connect(stale.context)).server == stale.server:
                self.connection = new

    def refusal(self, verb: str, kind: Kind, name: str, status: int, body: bytes) -> TrainctlError:
        try:
            answer = json.loads(body)
            message = str(answer["message"])
        except (ValueError, KeyError, TypeError):
            answer, message = {}, body[:500].decode(errors="replace").strip()
        where = f" in the namespace {self.namespace}" if kind.namespaced else ""
        login_error = self.connection.login_error
        if status == 401 or (status == 403 and login_error):
            return UnreachableError(
                f"the cluster refused the credentials of the context {self.connection.context}; "
                f"log in again. {login_error}".strip()
            )
        # A Conflict comes from two requests that count against one ResourceQuota at once.
        if status == 429 or status >= 500 or answer.get("reason") == "Conflict":
            return UnreachableError(f"the cluster could not {verb} {kind.resource}: {message}")
        if status == 403 and f"cannot {verb} resource" in message:
            resource = f"{kind.resource}/{name.partition('/')[2]}".rstrip("/")
            text = f"you may not {verb} {resource}{where}; `trainctl doctor` lists what is needed"
            return ApiError(status, f"forbidden: {text} ({message})", forbidden=True, said=message)
        if status == 404 and kind.comes_with and not dig(answer, "details", "name"):
            text = f"the cluster has no {kind.resource} ({kind.api_version})"
            return ApiError(
                status, f"{text}: that CRD is not installed. It needs {kind.comes_with}"
            )
        text = f"the cluster refused to {verb} the {kind.name}{where}: {message}"
        return ApiError(status, text, said=message)

    def _namesake(self, kind: Kind, body: Json) -> Json | None:
        try:
            return self.get(kind, body["metadata"]["name"])
        except ApiError as error:
            if error.forbidden:  # as a job's Secret is, to the least role
                return body
            raise

    def _json(
        self,
        verb: str,
        kind: Kind,
        name: str = "",
        body: Json | None = None,
        query: Json | None = None,
        headers: dict[str, str] | None = None,
    ) -> Json:
        response = self._send(verb, kind, name, body, query or {}, headers or {}, stream=False)
        try:
            return dict(json.loads(response.data))
        except (ValueError, TypeError):
            raise self._unreachable("its answer is not that of a Kubernetes API server") from None

    def _send(
        self,
        verb: str,
        kind: Kind,
        name: str,
        body: Json | None,
        query: Json,
        headers: dict[str, str],
        *,
        stream: bool,
    ) -> Any:
        import urllib3

        method = {"create": "POST", "patch": "PATCH", "delete": "DELETE"}.get(verb, "GET")
        pauses, patience = iter(_PAUSES), time.monotonic() + _THROTTLED_SECONDS
        while True:
            connection = self.connection
            try:
                response = connection.pool.request(
                    method,
                    self.url(kind, name, query),
                    body=None if body is None else json.dumps(body).encode(),
                    headers={"content-type": "application/json", **connection.headers(), **headers},
                    timeout=urllib3.Timeout(connect=CONNECT_SECONDS, read=READ_SECONDS),
                    retries=False,
                    preload_content=not stream,
                )
                self._set_clock(response.headers.get("date"))
                if response.status < 300:
                    return response
                if (asked := _retry_after(response)) and time.monotonic() + asked < patience:
                    response.drain_conn()
                    time.sleep(asked)
                    continue
                failure = self.refusal(verb, kind, name, response.status, response.data)
                stale = response.status in (401, 403)
            except (urllib3.exceptions.HTTPError, OSError) as error:
                failure = self._unreachable(error)
                stale = isinstance(error, urllib3.exceptions.SSLError)
            pause = next(pauses, None)
            if pause is None or not isinstance(failure, UnreachableError):
                raise failure
            time.sleep(pause)
            if stale:
                self.reload(connection)

    def _set_clock(self, date: str | None) -> None:
        from email.utils import parsedate_to_datetime

        with contextlib.suppress(ValueError):
            self._clock_offset = parsedate_to_datetime(date or "").timestamp() - time.time()

    def _unreachable(self, cause: object) -> UnreachableError:
        reason = getattr(cause, "__cause__", None) or cause
        return UnreachableError(
            f"cannot reach the cluster at {self.connection.server} "
            f"(context {self.connection.context}): {reason}"
        )


def _retry_after(response: Any) -> int:
    """The seconds for which a server that throttles asks to be left alone."""
    asked = response.headers.get("retry-after", "")
    return int(asked) if response.status == 429 and asked.isdecimal() else 0


def _same_run(found: Json, body: Json) -> bool:
    return all(
        (body["metadata"].get(field) or {}).items() <= (found["metadata"].get(field) or {}).items()
        for field in ("labels", "annotations")
    )


@contextlib.contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status != 404:
            raise
