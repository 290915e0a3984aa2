"""Reading the manual as a Markdown viewer does."""

import itertools
import re
import shlex
from typing import NamedTuple

from markdown_it import MarkdownIt

from kit.places import EXAMPLES, ROOT

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
COOKBOOK = ROOT / "docs/cookbook.md"
ALL_PAGES = sorted({*MANUAL, *ROOT.glob("*.md"), *EXAMPLES.rglob("*.md")})


class Block(NamedTuple):
    language: str
    title: str | None
    text: str
    line: int


def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    for token in _tokens(page):
        if token.type == "fence":
            title = re.search(r'title="([^"]+)"', token.info)
            language = token.info.partition(" ")[0]
            yield Block(language, title and title[1], token.content, token.map[0] + 1)


def links(page):
    for token in _tokens(page):
        for child in token.children or ():
            if target := child.attrs.get("href") or child.attrs.get("src"):
                yield target


def anchors(page):
    """As GitHub makes them of headings."""
    tokens, found = _tokens(page), []
    for opening, title in itertools.pairwise(tokens):
        if opening.type == "heading_open":
            text = "".join(child.content for child in title.children)
            found.append(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-"))
    return {f"{name}-{n}" if (n := found[:i].count(name)) else name for i, name in enumerate(found)}


def trainctl_commands(console):
    """The arguments of each `trainctl` after a `$ ` prompt, in pipelines and `$(...)` too."""
    for line in re.findall(r"(?m)^\$ (.*)", console.replace("\\\n", " ")):
        if "trainctl" not in line:
            continue
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        command = []
        for word in (*words, ";"):
            if word and set(word) <= set(words.punctuation_chars):
                if command[:1] == ["trainctl"]:
                    yield command[1:]
                command = []
            elif command or not re.match(r"\w+=", word):
                command.append(word)
