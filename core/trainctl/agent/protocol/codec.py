"""Turning messages into JSON and back. A message is a NamedTuple, read by its annotations."""

from __future__ import annotations

import enum
import functools
import sys
from typing import Any, Callable, Dict, Mapping, TypeVar

Json = Dict[str, Any]
T = TypeVar("T")
_Reader = Callable[[Any], Any]

_PLAIN: dict[str, tuple[type, ...]] = {
    "bool": (bool,),
    "int": (int,),
    "float": (int, float),
    "str": (str,),
    "Json": (dict,),
}


def encode(value: Any, *, defaults: bool = True) -> Any:
    """Without `defaults`, a field that holds its default is left out."""
    if hasattr(value, "_fields"):
        usual = {} if defaults else value._field_defaults
        return {
            name: encode(item, defaults=defaults)
            for name, item in zip(value._fields, value)
            if name not in usual or item != usual[name]
        }
    if isinstance(value, (list, tuple)):
        return [encode(item, defaults=defaults) for item in value]
    return value.value if isinstance(value, enum.Enum) else value


def decode(kind: type[T], data: object) -> T:
    """Unknown fields are passed over. Raises ValueError if one is missing or of the wrong type."""
    if not isinstance(data, Mapping):
        raise ValueError(f"{data!r:.80} is no {kind.__name__}")
    readers = _readers(kind)  # type: ignore[arg-type]
    try:
        return kind(**{name: readers[name](data[name]) for name in data if name in readers})
    except TypeError as error:
        raise ValueError(f"not a whole {kind.__name__}: {error}") from None


@functools.lru_cache(maxsize=None)
def _readers(kind: type) -> dict[str, _Reader]:
    # From their text, as Python 3.8 cannot evaluate `int | None` or `list[str]`.
    names = vars(sys.modules[kind.__module__])
    return {
        field: _reader(annotation.__forward_arg__, names)
        for field, annotation in kind.__annotations__.items()
    }


def _reader(annotation: str, names: Mapping[str, Any]) -> _Reader:
    if annotation.endswith(" | None"):
        present = _reader(annotation[: -len(" | None")], names)
        return lambda value: None if value is None else present(value)
    if annotation.startswith("tuple["):
        each = _reader(annotation[len("tuple[") : -len(", ...]")], names)
        return lambda value: tuple(map(each, _checked((list, tuple), value)))
    if annotation.startswith("str | "):
        other = _reader(annotation[len("str | ") :], names)
        return lambda value: value if isinstance(value, str) else other(value)
    if annotation in _PLAIN:
        return functools.partial(_checked, _PLAIN[annotation])
    kind = names[annotation]
    if not isinstance(kind, type):  # A Literal, to which a later release may add.
        return functools.partial(_checked, (str,))
    return kind if issubclass(kind, enum.Enum) else functools.partial(decode, kind)


def _checked(kinds: tuple[type, ...], value: Any) -> Any:
    if not isinstance(value, kinds):
        raise ValueError(f"{value!r:.80} is no {kinds[-1].__name__}")
    return value
