"""Lay the backend's defaults, the target, the recipe and the command line over one another."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from trainctl.config.convert import Converter
from trainctl.config.keys import Key, keys_of
from trainctl.config.locks import Locks, is_within
from trainctl.config.nodes import Node, merge
from trainctl.config.roles import keys_from_roles, with_roles_filled_in
from trainctl.errors import unknown
from trainctl.model.fields import item_name
from trainctl.model.items import Mount
from trainctl.model.job import Job, Secret

STEP_LISTS = ("setup", "compile", "services", "finalize")
_ADDED = ("plugins", "secrets", *STEP_LISTS)
_AN_OPTION = "write it under `options`, or give -o {}=VALUE"
# The nearest spelling would mislead.
_INSTEAD = {
    "command": "did you mean 'run'?",
    "gpus": "write `gpus_per_node` under `options`",
    **dict.fromkeys(("extends", "default", "locked"), "only a target can have it"),
    "target": "name a target with --target; `targets` holds keys for each",
}

Layer = Mapping[str, Node]
"""Keys of `Job`, and `options`."""


class Laid(NamedTuple):
    """Some layers over one another, which need not make a whole job."""

    keys: Layer
    bindings: Mapping[str, Mount]


class Settled(NamedTuple):
    """The job that all the layers make together, with the mounts that they bind."""

    job: Job
    keys: Layer
    """The nodes that made the job, for their origins."""
    bindings: Mapping[str, Mount]
    locks: tuple[Locks, ...] = ()

    def refuse_if_locked(self, flag: str, key: str) -> None:
        """For a flag that overrules the key."""
        for lock in (lock for one in self.locks for lock in one.locks):
            if is_within(key, lock.name):
                raise lock.refusal(flag, f"this changes {lock.name}")


def layer_keys() -> dict[str, Key]:
    """A job's keys, with the forms that only a layer has: maps of mounts and of secrets."""
    keys = dict(keys_of(Job))
    for name, kind in (("mounts", Mapping[str, Mount]), ("secrets", Mapping[str, Secret])):
        keys[name] = keys[name]._replace(kind=kind | keys[name].kind)
    return keys


def read_layer(
    node: Node, is_option: Callable[[str], bool], path: str = "", also: Iterable[str] = ()
) -> Layer:
    """Check a layer by itself, so that a fault shows even where a later layer hides it."""
    keys = layer_keys()
    known = {*keys, "options", *also}
    layer = {name: child for name, child in node.entries(path).items() if name[:2] != "x-"}
    for name, child in layer.items():
        if name not in known:
            advice = _INSTEAD.get(name) or (is_option(name) and _AN_OPTION.format(name))
            problem = f"unknown key {name!r}; {advice}" if advice else unknown("key", name, known)
            raise child.error(path, problem)
    if "secrets" in layer:
        _refuse_values(layer["secrets"])
        layer["secrets"] = _secrets_as_list(layer["secrets"])
    if "mounts" in layer and isinstance(layer["mounts"].value, str):
        layer["mounts"] = layer["mounts"].holding(_items(layer["mounts"]))
    if "mounts" in layer and isinstance(layer["mounts"].value, list):
        for item in layer["mounts"].value:
            if isinstance(item.value, str) and "/" in item.value:
                raise item.error("mounts", "a list takes names; bind a folder with `{NAME: PATH}`")
    job_keys = {name: child for name, child in layer.items() if name in keys}
    Converter(partial=True).values(node.holding(job_keys), keys, path)
    return layer


def settle(site: Sequence[Layer], own: Sequence[Layer], root: Node, *, local: bool) -> Settled:
    """`site` is the backend's defaults and the target, whose lists the user's `own` add to."""
    converter = Converter(local=local)
    laid, bindings = lay(site, own, root, converter)
    nodes = next((one["nodes"] for one in own[::-1] if "nodes" in one), None)
    keys = {**laid, **keys_from_roles(laid, nodes)}
    return Settled(with_roles_filled_in(converter.build(root.holding(keys), Job)), keys, bindings)


def added_items(name: str, site: Sequence[Layer], own: Sequence[Layer]) -> list[Node]:
    """Of a list to which each of the site's layers adds, and the last of the user's."""
    lists = [layer[name] for layer in site if name in layer]
    lists += [layer[name] for layer in own if name in layer][-1:]
    return [item for found in lists for item in _items(found)]


def lay(site: Sequence[Layer], own: Sequence[Layer], root: Node, converter: Converter) -> Laid:
    keys: dict[str, Node] = {}
    for layer in (*site, *own):
        for name in layer.keys() & keys_of(Job).keys():
            keys[name] = _lay(name, keys.get(name), layer[name])
    for name in _ADDED:
        keys[name] = root.holding(added_items(name, site, own))
    secrets = [*_webhook_secret(keys.get("notify")), *_items(keys["secrets"])]
    keys["secrets"] = root.holding(_one_of_each(secrets))
    requests, bindings = _mounts(site, own, converter)
    keys["mounts"] = root.holding(requests)
    keys["code"] = _code(keys.get("code"), root)
    if "name" not in keys or keys["name"].is_null:
        keys["name"] = Node(default_name(root.folder), root.where, root.folder, "quoted")
    return Laid(keys, bindings)


def default_name(folder: Path) -> str:
    return re.sub(r"[^\w.-]+", "-", folder.name)[:60].strip("-.") or "job"


def _items(node: Node) -> list[Node]:
    if isinstance(node.value, list):
        return node.value
    return [] if node.is_null else [node]


def _lay(name: str, lower: Node | None, upper: Node) -> Node:
    if lower is None or name == "activate":
        return upper
    if name == "env" and not upper.is_null:
        return upper.holding(lower.entries() | upper.entries())
    if name == "profile" and upper.value == "nsys":
        upper = upper.holding({"tool": upper})
    if name == "code" and not (_is_no_code(upper) or upper.is_null or _is_no_code(lower)):
        above = _code_entries(upper)
        named = {key for key, node in above.items() if not node.is_null}
        displaced: tuple[str, ...] = ()
        if "path" in named:
            displaced = ("git", "ref")
        elif "git" in named:
            displaced = ("path",)
        below = {key: node for key, node in _code_entries(lower).items() if key not in displaced}
        return upper.holding(below | above)
    return merge(lower, upper)


def _is_no_code(node: Node) -> bool:
    return node.value == "none"


def _code_entries(node: Node) -> dict[str, Node]:
    return {"path": node} if isinstance(node.value, str) and not node.is_null else node.entries()


def _code(node: Node | None, root: Node) -> Node:
    if node is not None and _is_no_code(node):
        return root.holding("null")
    entries = _code_entries(node) if node else {}
    if all(entries[name].is_null for name in ("path", "git") if name in entries):
        if "ref" in entries and not entries["ref"].is_null:
            return node or root  # The model says what is wrong with it.
        entries = entries | {"path": root.holding(".")}
    return (node or root).holding(entries)


def _refuse_values(secrets: Node) -> None:
    """Without quoting the value, as other errors do: they end up in the logs of CI."""
    for item in _items(secrets):
        if isinstance(item.value, dict) and "name" not in item.value:
            pasted = any(isinstance(n.value, str) and not n.is_null for n in item.value.values())
            pasted = pasted and not item.value.keys() & keys_of(Secret).keys()
        else:
            pasted = isinstance(item.value, str) and "=" in item.value
        if pasted:
            raise item.error(
                "secrets",
                "a secret's value is never written down; list its name and export it, or write "
                "`NAME: {file: PATH}`",
            )


def _secrets_as_list(node: Node) -> Node:
    if not isinstance(node.value, dict):
        return node if node.is_null else node.holding(_items(node))
    if "name" in node.value and isinstance(node.value["name"].value, str):
        return node.holding([node])
    return node.holding(
        [
            source.holding(
                source.entries(f"secrets.{name}")
                | {"name": Node(name, source.where, source.folder, "quoted")}
            )
            for name, source in node.value.items()
        ]
    )


def _webhook_secret(notify: Node | None) -> list[Node]:
    """The secret that holds `notify`'s URL, which need not be listed under `secrets` as well."""
    url = notify.value.get("url") if notify and isinstance(notify.value, dict) else notify
    return _items(url) if url else []


def _one_of_each(secrets: list[Node]) -> list[Node]:
    """A later mention keeps the source that an earlier one gave, unless it has its own."""
    found: dict[Any, Node] = {}
    for node in secrets:
        entries = {"name": node} if isinstance(node.value, str) else node.entries()
        name = str(entries["name"].value) if "name" in entries else id(node)
        if name in found and not entries.keys() & {"file", "secret"}:
            earlier = found[name].entries()
            entries = {key: earlier[key] for key in earlier.keys() - {"optional"}} | entries
        found[name] = node.holding(entries)
    return list(found.values())


def _mounts(
    site: Sequence[Layer], own: Sequence[Layer], converter: Converter
) -> tuple[list[Node], dict[str, Mount]]:
    """A list asks for mounts and a map binds them. What the user binds is also asked for."""
    requests: list[Node] = []
    bound: dict[str, tuple[Node, bool]] = {}
    for index, layer in enumerate((*site, *own)):
        node = layer.get("mounts")
        if node is not None and isinstance(node.value, dict):
            bound |= {name: (child, index >= len(site)) for name, child in node.value.items()}
        elif node is not None:
            requests = list(_items(node))
    bindings = {}
    for name, (node, is_own) in bound.items():
        if not node.is_null:
            name_node = Node(name, node.where, node.folder, "quoted")
            converter.convert(name_node, str, "mounts", item_name)
            bindings[name] = attrs.evolve(converter.build(node, Mount, f"mounts.{name}"), name=name)
            if is_own or bindings[name].always:
                requests.append(name_node)
    return list({str(node.value): node for node in requests}.values()), bindings
