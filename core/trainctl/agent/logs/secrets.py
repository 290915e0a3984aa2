"""Reading the secrets, and keeping their values out of everything that is written."""

from __future__ import annotations

import json
import os
from typing import Iterable, Mapping

TOKEN = "TRAINCTL_TOKEN"
MASK = b"***"
# Masking anything shorter would garble the log, and show the value by its context.
_SHORTEST = 4
_SHORTEST_LINE = 8


def read_secrets(path: str, names: Iterable[str]) -> dict[str, str]:
    """From a JSON file or a folder with a file a name; what is not there, from the environment."""
    names = [TOKEN, *names]
    secrets = {name: os.environ[name] for name in names if name in os.environ}
    if not os.path.isdir(path):
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            return {**secrets, **json.load(file)}
    for name in names:
        if os.path.exists(os.path.join(path, name)):
            with open(os.path.join(path, name), "rb") as binary:
                secrets[name] = os.fsdecode(binary.read())
    return secrets


class Masker:
    """The secrets' values, in each form in which a program may print them."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        # A file's last newline is not part of what must stay hidden.
        bare = {name: text.strip() for name, text in secrets.items()}
        self._secrets = {name: text for name, text in bare.items() if len(text) >= _SHORTEST}
        forms: set[str] = set()
        for text in self._secrets.values():
            lines = [line.strip() for line in text.splitlines()]
            forms.update(line for line in lines if len(line) >= _SHORTEST_LINE or len(lines) == 1)
            forms.update((json.dumps(text)[1:-1], repr(text)[1:-1]))
        encoded = {os.fsencode(form) for form in forms if len(form) >= _SHORTEST}
        self._forms = sorted(encoded, key=len, reverse=True)
        self.longest = len(self._forms[0]) if self._forms else 0

    def mask(self, data: bytes) -> bytes:
        for form in self._forms:
            data = data.replace(form, MASK)
        return data

    def mask_text(self, text: str) -> str:
        return os.fsdecode(self.mask(os.fsencode(text)))

    def hide(self, text: str) -> str:
        """Put a placeholder for each value, which `reveal` undoes. No variable can hold a NUL."""
        for name, value in sorted(self._secrets.items(), key=lambda item: -len(item[1])):
            pieces = text.split("\0")
            pieces[::2] = [piece.replace(value, f"\0{name}\0") for piece in pieces[::2]]
            text = "\0".join(pieces)
        return text

    def reveal(self, text: str) -> str:
        pieces = text.split("\0")
        pieces[1::2] = [self._secrets.get(name, "") for name in pieces[1::2]]
        return "".join(pieces)
