"""What a run says of itself. Colleagues read it, so it holds no secret's value and no login."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from trainctl.config.convert import to_data
from trainctl.home import login_name
from trainctl.model.items import Label
from trainctl.model.job import Expand
from trainctl.model.plan import Submitted
from trainctl.planning.resolve.job import Resolved, without_logins
from trainctl.planning.secrets import sought_values
from trainctl.registry import own_version

MASK = "***"
_SHORTEST_MASKED = 4  # as in the job's output
# The second form is a password with a bare slash in it, told from a port by not being a number.
# What comes before an image's digest is no login.
_LOGIN = r"(\w{1,16})://([^/\s]*|[^/:\s\[]*:(?!\d+/)\S*)@(?!sha\d+:)"
_VARIABLE = r"\$(\{\w+\}|[A-Z_][A-Z0-9_]*)"


def describe(resolved: Resolved, labels: Sequence[Label]) -> Submitted:
    values = (value for _, value in sought_values(resolved.job, _SHORTEST_MASKED))
    secrets = sorted(values, key=len, reverse=True)

    def masked(value: Any) -> Any:
        return _masked(to_data(value), secrets)

    words = [word.expand if isinstance(word, Expand) else word for word in resolved.command]
    return Submitted(
        owner=login_name(),
        version=own_version(resolved.registry),
        labels=masked({label.name: label.value for label in labels}),
        command=masked(words),
        recipe=masked(without_logins(resolved.settled.job)),
        args=masked(resolved.args),
        options=masked(resolved.place.options),
        written=_masked_and_marked(resolved.written.to_json(), secrets),
    )


def _masked_and_marked(written: dict[str, Any], secrets: Sequence[str]) -> dict[str, Any]:
    masked = _masked(written, secrets)
    return {**masked, "masked": masked != written}


def _masked(data: Any, secrets: Sequence[str]) -> Any:
    if isinstance(data, dict):
        return {name: _masked(item, secrets) for name, item in data.items()}
    if isinstance(data, list):
        return [_masked(item, secrets) for item in data]
    if not isinstance(data, str):
        return data
    for secret in secrets:
        data = data.replace(secret, MASK)
    return re.sub(_LOGIN, _without_login, data) if "://" in data else data


def _without_login(url: re.Match[str]) -> str:
    scheme, login = url.groups()
    # A lone name is a token on the web. Elsewhere it is an ssh user, or a storage container.
    is_name = ":" not in login and not scheme.lower().startswith("http")
    is_filled_in_later = re.fullmatch(f"([^:]{{0,16}}:|{_VARIABLE}:)?{_VARIABLE}", login)
    return url[0] if is_name or is_filled_in_later else f"{scheme}://{MASK}@"
