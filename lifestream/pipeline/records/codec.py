"""Frozen dataclasses in the store's folders.

A field declared with `axes` becomes an array, named by its dotted path. All else becomes JSON.
The store never names a class: reading follows the type hints of the class that the caller expects.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np

from lifestream_storage.format.folder import Folder
from lifestream_storage.format.repository import Repository

T = TypeVar("T")

_Arrays = dict[str, tuple[tuple[str, ...], Any]]


def save(repository: Repository, kind: str, value: Any) -> str:
    """Write `value` to a new folder, for the caller to commit. Gives its path."""
    arrays: _Arrays = {}
    sizes: dict[str, int] = {}
    with repository.new_folder(kind) as folder:
        folder.values = _pack(value, "", arrays)
        for name, (dims, array) in arrays.items():
            # Two parts of one value may use a dimension's name for different lengths.
            shape = zip(dims, array.shape, strict=True)
            own = [dim if sizes.setdefault(dim, n) == n else f"{name}.{dim}" for dim, n in shape]
            folder.append(name, own, array)
    return folder.path


def load(repository: Repository, path: str, kind: type[T], *, skip: Collection[str] = ()) -> T:
    """The value in a folder. Fields in `skip` are not read, and take their defaults."""
    folder = repository.folder(path)
    values = {name: value for name, value in folder.values.items() if name not in skip}
    return _unpack(kind, values, "", folder)


def to_json(value: Any) -> Any:
    """A value without arrays as plain JSON, in which infinities and NaN are text."""
    return _pack(value, "", {})


def from_json(kind: type[T], value: Any) -> T:
    return _unpack(kind, value, "", None)


def _pack(value: Any, prefix: str, arrays: _Arrays) -> Any:
    if is_dataclass(value):
        packed = {}
        for field in fields(value):
            part = getattr(value, field.name)
            if "dims" not in field.metadata:
                packed[field.name] = _pack(part, f"{prefix}{field.name}.", arrays)
            elif part is not None:
                arrays[prefix + field.name] = field.metadata["dims"], part
        return packed
    if isinstance(value, Mapping):  # by position, as keys are users' text and never become paths
        return {k: _pack(v, f"{prefix}{i}.", arrays) for i, (k, v) in enumerate(value.items())}
    if isinstance(value, tuple | list):
        return [_pack(item, f"{prefix}{i}.", arrays) for i, item in enumerate(value)]
    if isinstance(value, np.generic):
        value = value.item()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _unpack(hint: Any, value: Any, prefix: str, folder: Folder | None) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if value is None:
        return None
    if origin in (Union, UnionType):
        fitting = [option for option in arguments if _fits(option, value)]
        return _unpack(fitting[0], value, prefix, folder) if fitting else value
    if isinstance(hint, type) and is_dataclass(hint):
        parts = {}
        for field in fields(hint):
            name, path = field.name, prefix + field.name
            if "dims" in field.metadata:
                parts[name] = folder[path] if folder and path in folder.arrays else None
            elif name in value:
                parts[name] = _unpack(_hints(hint)[name], value[name], f"{path}.", folder)
        return hint(**parts)
    if isinstance(value, dict) and arguments:
        items = enumerate(value.items())
        return {k: _unpack(arguments[1], v, f"{prefix}{i}.", folder) for i, (k, v) in items}
    if isinstance(value, list) and arguments:
        fixed = origin is tuple and arguments[-1] is not Ellipsis
        parts_of = enumerate(
            zip(arguments if fixed else arguments[:1] * len(value), value, strict=True)
        )
        unpacked = [_unpack(h, item, f"{prefix}{i}.", folder) for i, (h, item) in parts_of]
        return tuple(unpacked) if origin is tuple else unpacked
    return float(value) if hint is float else value


def _fits(hint: Any, value: Any) -> bool:
    if isinstance(value, dict) and is_dataclass(hint):
        return value.keys() <= {field.name for field in fields(hint)}
    origin = get_origin(hint)
    if isinstance(value, dict | list):
        return isinstance(origin, type) and issubclass(origin, Mapping) == isinstance(value, dict)
    return hint is float and value in ("inf", "-inf", "nan")


_hints = cache(get_type_hints)
