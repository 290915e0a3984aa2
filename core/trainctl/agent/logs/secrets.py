"""Reading the secrets, and keeping their values out of everything that is written."""

from __future__ import annotations

import hashlib
import hmac
import json
import os
import re
from typing import Iterable, Mapping

TOKEN = "TRAINCTL_TOKEN"
SHARED_TOKEN = "TRAINCTL_SHARED_TOKEN"
"""What a plugin's `token` variables hold. The run's own token cannot be worked out from it."""
MASK = b"***"
# Masking anything shorter would garble the log, and show the value by its context.
_SHORTEST = 4
_LONGEST_WHOLE = 4096
_NONCE = 32
_NEVER_ESCAPED = "[A-Za-z0-9_]+"


def read_secrets(path: str, names: Iterable[str], sealed: str | None = None) -> dict[str, str]:
    """From a JSON file or a folder with a file a name; what is not there, from the environment.

    For a run in a hold those are the hold's, whose token opens the run's own in the file `sealed`.
    """
    secrets = _read(path, names, sealed)
    if token := secrets.get(TOKEN):
        secrets[SHARED_TOKEN] = hmac.new(token.encode(), b"shared", "sha256").hexdigest()
    return secrets


def _read(path: str, names: Iterable[str], sealed: str | None) -> dict[str, str]:
    if sealed:
        with open(sealed, "rb") as binary:
            nonce, data = binary.read(_NONCE), binary.read()
        return dict(json.loads(_with_stream(read_secrets(path, ())[TOKEN], nonce, data)))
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


def seal(secrets: Mapping[str, str], token: str) -> bytes:
    """Secrets as they may cross the network and lie on a disk. Its digest guards it from change."""
    nonce = os.urandom(_NONCE)
    return nonce + _with_stream(token, nonce, json.dumps(dict(secrets)).encode())


def _with_stream(token: str, nonce: bytes, data: bytes) -> bytes:
    """SHAKE256 as a stream cipher, since the standard library has no other."""
    stream = hashlib.shake_256(b"seal" + nonce + token.encode()).digest(len(data))
    return bytes(one ^ other for one, other in zip(data, stream))


class Spellings:
    """One text, however a shell, Python, JSON or a URL has escaped its characters."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._pattern: re.Pattern[bytes] | None = None
        plain = re.findall(_NEVER_ESCAPED, text)
        self._clue = max(plain, key=len, default="").encode()
        self.longest = len(text) + 32 * (len(text) - sum(map(len, plain)))

    def mask(self, data: bytes) -> bytes:
        if self._clue not in data:  # as with nearly all output
            return data
        if len(self._clue) == len(self._text):
            return data.replace(self._clue, MASK)
        if not self._pattern:
            pieces = re.findall(rf"({_NEVER_ESCAPED})|([\\'\"]+)|(.)", self._text, re.DOTALL)
            self._pattern = re.compile(b"".join(_spellings(*piece) for piece in pieces))
        return self._pattern.sub(MASK, data)


def _spellings(plain: str, quoting: str, other: str) -> bytes:
    """The pattern for one piece of a text, which is of one of these three kinds."""
    if plain:
        return plain.encode()
    if quoting:  # Each round of quoting makes more of the same three characters.
        one = rb"[\\'\"]|%(?:25)?(?:2[27]|5c)|(?<=\\)(?:x|u00)(?:2[27]|5c)"
        return b"(?i:%s){%d,%d}" % (one, len(quoting), 24 * len(quoting))
    raw = os.fsencode(other)
    escaped = {json.dumps(other)[1:-1], ascii(other)[1:-1], repr(raw)[2:-1]}
    escaped |= {"".join(form % byte for byte in raw) for form in ("\\%03o", "\\x%02x")}
    escaped |= {f"\\u{ord(other):04x}", *(["\\E"] if other == "\x1b" else [])}
    ways = [re.escape(way.encode()).replace(rb"\\", rb"\\{1,4}") for way in escaped - {other}]
    ways.append(b"".join(rb"%%(?:25)?%02x" % byte for byte in raw))
    ways += [rb"\+"] if other == " " else []
    if other != "\n":  # Output is masked a line at a time.
        ways.append(rb"\\{0,3}" + re.escape(raw))
    ways.sort(key=len, reverse=True)
    return b"(?i:%s)" % b"|".join(dict.fromkeys(ways))


class Masker:
    """The secrets' values, in each form in which a program may print them."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        # A file's last newline is not part of what must stay hidden.
        bare = {name: text.strip() for name, text in secrets.items()}
        self._secrets = {name: text for name, text in bare.items() if len(text) >= _SHORTEST}
        texts = {*self._secrets.values()}
        lines = {line.strip() for text in texts for line in text.splitlines()}
        # Whole too, for an escaped form, in which a short line does not stand by itself.
        texts = {text for text in texts if len(text) <= _LONGEST_WHOLE} | lines
        self._forms = [
            Spellings(text)
            for text in sorted(texts, key=len, reverse=True)
            if len(text) >= _SHORTEST
        ]
        self.longest = max((form.longest for form in self._forms), default=0)
        short = [line for line in lines if len(line) < _SHORTEST and re.search(r"\w", line)]
        choices = b"|".join(re.escape(os.fsencode(line)) for line in short)
        self._short_line = re.compile(rb"(?m)^[ \t]*(%s)(?=['\"]?$)" % choices) if short else None

    def mask(self, data: bytes) -> bytes:
        for form in self._forms:
            data = form.mask(data)
        return self._short_line.sub(MASK, data) if self._short_line else data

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
