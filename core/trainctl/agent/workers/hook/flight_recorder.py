"""Reading PyTorch's flight recorder, in a program that has imported PyTorch.

Its functions are private, so any error in them only means that there is nothing to read.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DUMPS = "flight-recorder"
"""The folder, beside the hook's, from which the agent takes the dumps."""
_RECORDERS = ("_dump_nccl_trace", "_dump_fr_trace")
_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
_DEFAULT_GROUP = "0"


def redirect(folder: str) -> None:
    """Have PyTorch put its own dump there when a collective times out, unless the user chose."""
    if not any(name in os.environ for name in _VARIABLES):
        os.putenv(_VARIABLES[0], _prefix(folder))  # Only C++ reads it.


def counters() -> list[tuple[str, int, bool]]:
    """For each process group: its name, the collectives entered, and whether one is unfinished."""
    entered: dict[str, int] = {}
    unfinished = set()
    try:
        for entry in (entry for recorder in _RECORDERS for entry in _entries(recorder)):
            group = entry["process_group"][0]
            entered[group] = max(entered.get(group, 0), entry["collective_seq_id"])
            if not entry["retired"] and entry["state"] != "completed":
                unfinished.add(group)
        if not entered and sys.modules["torch.distributed"].is_initialized():
            entered[_DEFAULT_GROUP] = 0
    except Exception:
        return []
    return [(group, count, group in unfinished) for group, count in sorted(entered.items())]


def dump(folder: str) -> None:
    """Write what PyTorch would at a timeout, less the stacks, whose reading can deadlock."""
    try:
        recorder = next(recorder for recorder in _RECORDERS if _entries(recorder))
        data = _function(recorder)(includeStackTraces=False)
        with open(f"{_prefix(folder)}{sys.modules['torch.distributed'].get_rank()}", "wb") as file:
            file.write(data)
    except Exception:
        return


def _prefix(folder: str) -> str:
    return f"{os.path.dirname(folder)}/{DUMPS}/rank_"


def _function(name: str) -> Any:
    return getattr(sys.modules.get("torch._C._distributed_c10d"), name, None)


def _entries(recorder: str) -> list[dict[str, Any]]:
    read = _function(recorder + "_json")
    return list(sys.modules["json"].loads(read()).get("entries", ())) if read else []
