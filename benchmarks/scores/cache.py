"""Figures that are measured again only when their code, libraries or data have changed."""

from __future__ import annotations

import hashlib
import inspect
import json
from functools import cache, partial
from importlib import import_module
from importlib.metadata import packages_distributions, version
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

_PRODUCT = "lifestream", "lifestream_storage"


class Cache:
    """A folder with one file for each method and case."""

    def __init__(self, folder, data):
        self.folder, self.data = folder, data
        self.contents = _digest_of_files(sorted(p for p in data.rglob("*") if p.is_file()))
        folder.mkdir(parents=True, exist_ok=True)

    def figures(self, method, case):
        key = json.dumps([case, self.contents, sorted(set(_ingredients(method, set())))])
        file = self.folder / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
        if not file.exists():
            measured = {name: float(value) for name, value in method(self.data, case).items()}
            file.write_text(json.dumps(measured))
        return json.loads(file.read_text())


def _ingredients(value, seen):
    """Texts that change when `value` may behave otherwise.

    Those are the source of each benchmark function that it reaches, the constants that they use,
    the version of each library, and the whole of lifestream's source if they use any of it.
    """
    if isinstance(value, partial):
        value = value.func, value.args, value.keywords
    if isinstance(value, dict):
        value = tuple(value.items())
    if isinstance(value, tuple | list):
        for index, part in enumerate(value):
            yield from (f"{index} {text}" for text in _ingredients(part, seen))
    elif isinstance(value, ModuleType | FunctionType | type):
        module = value.__name__ if isinstance(value, ModuleType) else value.__module__
        if not module.startswith("benchmarks."):
            yield _release(module.partition(".")[0])
        elif value not in seen:
            seen.add(value)
            yield inspect.getsource(value)
            for part in _used_by(value):
                yield from _ingredients(part, seen)
    elif isinstance(value, str | int | float | None):
        yield repr(value)


def _used_by(value):
    if not isinstance(value, FunctionType):
        functions = [part for part in vars(value).values() if isinstance(part, FunctionType)]
        return [one for one in functions if one.__code__.co_filename == inspect.getfile(value)]
    names = sorted(_names(value.__code__))
    imported = [ModuleType(name) for name in names if name.partition(".")[0] in _installed()]
    return imported + [value.__globals__[name] for name in names if name in value.__globals__]


def _names(code):
    inner = (_names(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*inner)


_installed = cache(packages_distributions)


@cache
def _release(package):
    if package in _PRODUCT:
        folders = [Path(import_module(name).__file__).parent for name in _PRODUCT]
        return _digest_of_files([p for folder in folders for p in sorted(folder.rglob("*.py"))])
    return " ".join([package, *map(version, _installed().get(package, []))])


def _digest_of_files(paths):
    digest = hashlib.sha256()
    for path in paths:
        digest.update(path.read_bytes())
    return digest.hexdigest()
