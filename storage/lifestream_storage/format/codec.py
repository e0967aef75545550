"""Frozen dataclasses as JSON and named arrays.

The store never names a class: reading follows the type hints of the class that the caller expects.
Stored fields that the class lacks are ignored, and fields that the store lacks take their
defaults. A field's `metadata` may hold:

- `"dims"`: the field is an array with these dimensions, stored under its dotted path.
- `"stored"`: its name in the store, if that is not its name in Python. A test pins every stored
  name, so a field that is renamed must give its old name here.
- `"older"`: its value in data that was stored before the field existed, if not its default.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np

T = TypeVar("T")

Arrays = dict[str, tuple[tuple[str, ...], Any]]
"""By dotted path, each array with the names of its dimensions."""
ArraySource = Callable[[str], Any]
"""Gives the array at a dotted path, or None if there is none."""


class MissingFieldError(ValueError):
    """Stored data lacks a field that has no default. The argument is its dotted path."""


class StoredField(NamedTuple):
    name: str
    stored: str
    hint: Any
    metadata: Mapping[str, Any]
    required: bool
    plain: bool
    """Whether its JSON is its value, so that reading need not look inside it."""


@cache
def stored_fields(kind: type[Any]) -> list[StoredField]:
    hints = get_type_hints(kind)
    return [
        StoredField(
            field.name,
            field.metadata.get("stored", field.name),
            hints[field.name],
            field.metadata,
            field.default is MISSING and field.default_factory is MISSING,
            _is_plain(hints[field.name]),
        )
        for field in fields(kind)
    ]


def to_json(value: Any, arrays: Arrays | None = None, prefix: str = "") -> Any:
    """A value as JSON, in which infinities and NaN are text. Its arrays are put in `arrays`."""
    if isinstance(value, str | int):
        return value
    if is_dataclass(value):
        packed = {}
        for field in fields(value):
            name, part = field.metadata.get("stored", field.name), getattr(value, field.name)
            if "dims" not in field.metadata:
                packed[name] = to_json(part, arrays, f"{prefix}{name}.")
            elif part is not None and arrays is not None:
                arrays[prefix + name] = field.metadata["dims"], part
        return packed
    if isinstance(value, Mapping):  # by position, as keys are users' text and never become paths
        return {k: to_json(v, arrays, f"{prefix}{i}.") for i, (k, v) in enumerate(value.items())}
    if isinstance(value, tuple | list):
        return [to_json(item, arrays, f"{prefix}{i}.") for i, item in enumerate(value)]
    if isinstance(value, np.generic):
        value = value.item()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def from_json(kind: type[T], value: Any, arrays: ArraySource = lambda path: None) -> T:
    """The inverse of `to_json`. Raises `MissingFieldError`."""
    return _unpack(kind, value, "", arrays)


def _unpack(hint: Any, value: Any, prefix: str, arrays: ArraySource) -> Any:
    if value is None:
        return None
    if isinstance(hint, type) and is_dataclass(hint):
        parts = {}
        for name, stored, own, metadata, required, plain in stored_fields(hint):
            if "dims" in metadata and (array := arrays(prefix + stored)) is not None:
                parts[name] = array
            elif stored in value:
                part = value[stored]
                parts[name] = part if plain else _unpack(own, part, f"{prefix}{stored}.", arrays)
            elif "older" in metadata:
                parts[name] = metadata["older"]
            elif required:
                raise MissingFieldError(prefix + stored)
        return hint(**parts)
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return _unpack(max(arguments, key=lambda one: _fit(one, value)), value, prefix, arrays)
    if isinstance(value, dict) and arguments:
        items = enumerate(value.items())
        return {k: _unpack(arguments[-1], v, f"{prefix}{i}.", arrays) for i, (k, v) in items}
    if isinstance(value, list) and arguments:
        fixed = origin is tuple and arguments[-1] is not Ellipsis
        pairs = zip(arguments if fixed else arguments[:1] * len(value), value, strict=True)
        unpacked = [_unpack(h, item, f"{prefix}{i}.", arrays) for i, (h, item) in enumerate(pairs)]
        return tuple(unpacked) if origin is tuple else unpacked
    return float(value) if hint is float else value


def _fit(hint: Any, value: Any) -> float:
    """How well one member of a union suits a JSON value. One that takes it as it is scores 0."""
    origin = get_origin(hint)
    if isinstance(value, dict) and isinstance(hint, type) and is_dataclass(hint):
        return 1 + sum(field.stored in value for field in stored_fields(hint))
    if isinstance(value, dict | list) and isinstance(origin, type):
        return 1 if issubclass(origin, Mapping) == isinstance(value, dict) else -1
    if hint is float:
        return 1 if value in ("inf", "-inf", "nan") else -0.5
    return -1 if is_dataclass(hint) or isinstance(origin, type) else 0


def _is_plain(hint: Any) -> bool:
    if get_origin(hint) in (dict, list, Union, UnionType):
        return all(map(_is_plain, get_args(hint)))
    return hint in (str, int, bool, NoneType, Any) or get_origin(hint) is Literal
