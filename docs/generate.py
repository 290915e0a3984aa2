"""Fill in the manual's tables from the classes that declare keys and options.

    python docs/generate.py [--check] [FILE...]

A table goes between `<!-- generated: package.Class -->` and `<!-- end -->`. After the name,
`flat` leaves out the keys of nested classes. The name may also be that of a function with no
arguments, which returns Markdown.
"""

from __future__ import annotations

import argparse
import pkgutil
import re
import sys
from pathlib import Path

from trainctl.config.keys import keys_of
from trainctl.config.reference import describe

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(
    r"^(<!-- generated: (\S+)( flat)? -->\n)(?:(?!<!-- generated).)*?^(<!-- end -->)",
    re.DOTALL | re.MULTILINE,
)


def table(name: str, *, flat: bool) -> str:
    source = pkgutil.resolve_name(name)
    if not isinstance(source, type):
        return str(source()).rstrip("\n") + "\n"
    rows = [("Key", "Type", "Default", "Meaning"), ("---",) * 4]
    for row in describe(keys_of(source).values(), nested=not flat):
        default = row.default if row.default in ("", "required") else f"`{row.default}`"
        rows.append((f"`{row.name}`", row.type, default, row.help))
    return "".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |\n" for row in rows
    )


def filled(path: Path) -> str:
    text = path.read_text(encoding="utf-8")
    result, count = BLOCK.subn(lambda m: m[1] + table(m[2], flat=bool(m[3])) + m[4], text)
    if count != len(re.findall(r"(?m)^<!-- generated", text)):
        sys.exit(f"{path}: a `generated` comment is malformed, or has no <!-- end -->")
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description="Fill in the manual's generated tables.")
    parser.add_argument("files", nargs="*", type=Path, help="by default, the whole manual")
    parser.add_argument("--check", action="store_true", help="change nothing; fail if any is stale")
    arguments = parser.parse_args()
    stale = []
    for path in arguments.files or [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]:
        text = filled(path)
        if text != path.read_text(encoding="utf-8"):
            stale.append(path)
            if not arguments.check:
                path.write_text(text, encoding="utf-8")
    for path in stale:
        print(f"{path}: {'stale; run docs/generate.py' if arguments.check else 'updated'}")
    return 1 if stale and arguments.check else 0


if __name__ == "__main__":
    sys.exit(main())
