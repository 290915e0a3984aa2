"""Print every figure, from one run. Names as arguments choose some of the benchmarks."""

from __future__ import annotations

import importlib
import sys
import traceback
from pathlib import Path

from common import show

NAMES = sorted({path.stem for path in Path(__file__).parent.glob("*.py")} - {"common", "run_all"})


def main(names: list[str]) -> int:
    failed = []
    for name in names or NAMES:
        try:
            show(importlib.import_module(name).measure())
        except Exception:  # The others are still worth their figures.
            traceback.print_exc()
            failed.append(name)
    if failed:
        print(f"could not run: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
