"""The agents' events, as far as the end of a pod's log holds them."""

from __future__ import annotations

import re

from trainctl import Event, parse_events
from trainctl_k8s.client.api import Api
from trainctl_k8s.client.kinds import POD
from trainctl_k8s.run.pod_state import Pod

_NUMBER = re.compile(rb"^\d+ ", re.MULTILINE)


def last_events(api: Api, pod: Pod, lines: int) -> list[Event]:
    batches = api.lines("get", POD, f"{pod.name}/log", container=pod.container, tailLines=lines)
    return parse_events(_NUMBER.sub(b"", b"\n".join(line for lines in batches for line in lines)))
