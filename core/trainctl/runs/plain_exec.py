"""`Scheduler.exec` as a program, for a scheduler that can use only its process's own streams."""

from __future__ import annotations

import json
import sys

from trainctl.errors import TrainctlError
from trainctl.registry import Registry

if __name__ == "__main__":
    name, ref, node, *command = sys.argv[1:]
    try:
        sys.exit(Registry().scheduler(name).exec(json.loads(ref), int(node), command, tty=False))
    except TrainctlError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
