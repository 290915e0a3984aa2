"""The messages that a run posts to its `notify` webhook. No trouble with one reaches the run."""

from __future__ import annotations

import json
import os
import time
from typing import TYPE_CHECKING, Mapping

from . import threads
from .logs.spool import Spool
from .protocol.codec import Json
from .protocol.failures import Failure
from .protocol.plan import Plan
from .protocol.verdicts import Verdict

if TYPE_CHECKING:
    from threading import Thread

_TIMEOUT = 20.0
_LAST_WAIT = 2.0
"""For how long the agent stays for an answer, once the run has its verdict."""


class Notices:
    """Member 0's webhook."""

    def __init__(self, plan: Plan, secrets: Mapping[str, str], spool: Spool) -> None:
        self._plan = plan
        self._url = secrets.get(plan.notify.url, "").strip() if plan.notify else ""
        self._spool = spool
        self._posts: list[Thread] = []
        self._troubles: list[str] = []

    def restarted(self, failure: Failure, attempt: int) -> None:
        self._post("restarted", failure, attempt + 1, None)

    def ended(self, verdict: Verdict) -> None:
        if not verdict.requeue:  # The next allocation tells of that, if it comes.
            self._post(verdict.state, verdict.failure, verdict.attempts, verdict.exit_code)
        deadline = time.monotonic() + _LAST_WAIT
        for post in self._posts:
            post.join(max(deadline - time.monotonic(), 0))
        if any(post.is_alive() for post in self._posts):
            self._troubles.append("it has not answered")
        self.warn()

    def warn(self) -> None:
        while self._troubles:
            self._spool.note(f"notify: the webhook may lack a message, as {self._troubles.pop(0)}")

    def _post(self, event: str, failure: Failure | None, attempts: int, code: int | None) -> None:
        plan = self._plan
        if not (self._url and plan.notify and event in plan.notify.on):
            return
        info = plan.description["info"]
        text = f"Run {plan.run_id} {_quoted(plan.name)} of {_quoted(info['owner'])} {event}"
        if failure:
            text += f": {_quoted(failure.message)}"
            text += f" on host {_quoted(failure.host)}" if failure.host else ""
        message = {
            "text": text,
            "event": event,
            **{key: info[key] for key in ("id", "name", "owner", "labels", "backend", "target")},
            "output_dir": plan.output_dir,
            "attempts": attempts,
            "exit_code": code,
            "failure": failure and failure.brief()._asdict(),
        }
        earlier = self._posts[-1:]
        self._posts = [post for post in self._posts if post.is_alive()]
        self._posts.append(threads.start(lambda: self._send(message, earlier)))

    def _send(self, message: Json, earlier: list[Thread]) -> None:
        for post in earlier:  # So that they arrive in order, unless that one is stuck.
            post.join(_LAST_WAIT / 2)
        try:
            import urllib.request as web

            data = self._spool.masker.mask(json.dumps(message).encode())
            headers = {"Content-Type": "application/json", "User-Agent": "trainctl"}
            request = web.Request(self._url, data, headers)
            proxies = {**web.getproxies(), **self._proxies()}
            is_direct = web.proxy_bypass_environment(request.host, proxies)  # type: ignore[attr-defined]
            opener = web.build_opener(web.ProxyHandler({} if is_direct else proxies))
            with opener.open(request, timeout=_TIMEOUT) as answer:
                if answer.url != self._url:  # A redirect is followed without the message.
                    self._troubles.append("its URL redirects to another")
        except Exception as error:
            self._troubles.append(_without_url(error))

    def _proxies(self) -> dict[str, str]:
        given = {each.name.lower(): each.value for each in (*self._plan.env, *self._plan.user_env)}
        return {way: given[n] for way in ("http", "https", "no") if (n := f"{way}_proxy") in given}


def _quoted(text: str) -> str:
    """Chat programs make no link, mention or markup of what stands in backticks with no `<`."""
    text = " ".join(text.replace("`", "'").split())
    return "`" + text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;") + "`"


def _without_url(error: Exception) -> str:
    """An error's own words may hold a part of the URL, which no mask would catch."""
    if isinstance(code := getattr(error, "code", None), int):
        return f"it answered with status {code}"
    cause = getattr(error, "reason", error)
    if isinstance(cause, ConnectionError) and cause.errno:
        return f"it could not be reached ({os.strerror(cause.errno)})"
    return f"it could not be reached ({type(cause).__name__})"
