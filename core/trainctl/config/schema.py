"""The recipe's JSON Schema, for editors. It knows keys and shapes; the planner checks values."""

from __future__ import annotations

import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from trainctl.config.keys import (
    Key,
    branches,
    is_class,
    is_list,
    is_map,
    item_of,
    keys_of,
    shorthand_of,
)
from trainctl.config.layers import layer_keys
from trainctl.model.fields import Duration, LocalPath

Schema = dict[str, Any]

_NULL = {"type": "null"}
_SCALARS: dict[Any, Schema] = {
    # An editor reads 3.10 and off as a number and a boolean; trainctl takes them as text.
    str: {"type": ["string", "number", "boolean"]},
    LocalPath: {"type": ["string", "number"]},
    Duration: {"type": "string", "pattern": r"^\s*\d.*[a-zA-Z:].*$|^\s*\d+:\d\d:\d\d\s*$"},
    int: {"type": ["integer", "string"], "pattern": r"^[-+]?\d[\d_]*$"},
    float: {"type": ["number", "string"], "pattern": r"^[-+]?[\d.]+([eE][-+]?\d+)?$"},
    bool: {"enum": [True, False, "true", "false", "yes", "no", "on", "off", 1, 0]},
}


def recipe_schema(options: Mapping[str, Sequence[type]]) -> Schema:
    """`options` has the classes of each installed backend's options."""
    shared = _properties(layer_keys())
    definitions = {
        **{f"key.{name}": schema for name, schema in shared.items()},
        **{f"options.{name}": _options(classes) for name, classes in options.items()},
    }

    def layer(its_options: Schema, **more: Schema) -> Schema:
        keys = {name: {"$ref": f"#/definitions/key.{name}"} for name in shared}
        return _object({**keys, "options": its_options, **more}) | {
            "patternProperties": {"^x-": {}}
        }

    def options_of(backend: str) -> Schema:
        return {"$ref": f"#/definitions/options.{backend}"}

    any_options = {"description": "The backend's options.", "type": ["object", "null"]}
    recipe = layer(
        any_options,
        backend={
            "description": "Used when the command line names no backend or target.",
            "type": ["string", "null"],
            "examples": list(options),
        },
        backends={
            "description": "Keys laid over the rest for one backend.",
            "type": ["object", "null"],
            "properties": {name: layer(options_of(name)) for name in options},
            "additionalProperties": layer(any_options),
        },
        targets={
            "description": "Keys laid over the rest for one target.",
            "type": ["object", "null"],
            "additionalProperties": layer(any_options),
        },
    )
    by_backend = [
        {
            "if": {"properties": {"backend": {"const": name}}, "required": ["backend"]},
            "then": {"properties": {"options": options_of(name)}},
        }
        for name in options
    ]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "trainctl recipe",
        **recipe,
        "type": "object",
        "anyOf": [{"required": [key]} for key in ("run", "roles", "backends", "targets")],
        **({"allOf": by_backend} if by_backend else {}),
        "definitions": definitions,
    }


def _options(classes: Sequence[type]) -> Schema:
    """Two machines of one backend may each declare an option of the same name."""
    found: dict[str, list[Schema]] = {}
    for declared in classes:
        for name, schema in _properties(keys_of(declared)).items():
            found.setdefault(name, []).append(schema)
    return _object({name: _any_of(schemas) for name, schemas in found.items()})


def _object(properties: Mapping[str, Schema]) -> Schema:
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


def _properties(keys: Mapping[str, Key]) -> dict[str, Schema]:
    return {
        name: {"description": key.help, "anyOf": [*_forms(key.kind), _NULL]}
        for name, key in keys.items()
    }


def _any_of(schemas: list[Schema]) -> Schema:
    return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}


def _forms(kind: Any) -> list[Schema]:
    forms: list[Schema] = []
    for member in branches(kind):
        if is_list(member):
            item = _forms(item_of(member))
            forms.append({"type": "array", "items": _any_of([*item, _NULL])})
            forms += item if len(branches(kind)) == 1 else item[:1]  # One item needs no list.
        elif is_map(member):
            values = _any_of([*_forms(item_of(member)), _NULL])
            forms.append({"type": "object", "additionalProperties": values})
        elif is_class(member):
            if short := shorthand_of(member):
                forms += _forms(keys_of(member)[short].kind)
            forms.append(_object(_properties(keys_of(member))))
        elif typing.get_origin(member) is Literal:
            forms.append({"enum": list(typing.get_args(member))})
        else:
            forms.append(_SCALARS.get(member, {}))
    return forms
