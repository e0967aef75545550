"""Declaring an option once, for the estimators, `Store`, the commands, the config and the flows.

An option is a dataclass field made by `option`. Its type hint and its limits say which values it
takes, and every interface builds its parameter, its help and its refusals from that.
"""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cache, wraps
from math import inf
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import (
    Any,
    ClassVar,
    Concatenate,
    Literal,
    ParamSpec,
    Self,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from lifestream.core.errors import DataError
from lifestream.core.wording import as_text
from lifestream_storage.messages import Message, Option

P = ParamSpec("P")
T = TypeVar("T")
First = TypeVar("First")
Kind = TypeVar("Kind")


@dataclass(frozen=True)
class Declaration:
    """All that is said of an option beside its name, type and default."""

    help: str
    metavar: str | None = None
    """What stands for its value in a command's help."""
    group: str | None = None
    """Its heading there."""
    flags: tuple[str, ...] | None = None
    """Its spellings in a command, if not `--its-name`. Empty if it has none that takes a value."""
    switches: Mapping[str, tuple[Any, str]] = field(default_factory=dict)
    """Flags that each stand for one value, with their help."""
    least: float | None = None
    above: float | None = None
    most: float | None = None
    weighs: str = "state"
    """What the keys of a mapping name."""


def option(default: Any, help: str, *how: Any, older: Any = ..., **more: Any) -> Any:
    """A dataclass field that declares an option. The other arguments are a `Declaration`'s.

    `older` is its value in models that were stored before it existed, if not the default.
    """
    stored = {} if older is ... else {"older": older}
    return field(default=default, metadata={"option": Declaration(help, *how, **more), **stored})


def declarations(kind: Any) -> dict[str, Declaration]:
    return {f.name: f.metadata["option"] for f in fields(kind) if "option" in f.metadata}


@cache
def alternatives(kind: type, name: str) -> tuple[Any, ...]:
    """The members of an option's type hint."""
    hint = get_type_hints(kind)[name]
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


@dataclass
class Options:
    """Options that are checked when they are made, and hold plain Python values from then on.

    NumPy's numbers become Python's, one name becomes a tuple of names, and states become text.
    """

    refusal: ClassVar[type[ValueError]] = DataError
    """The error for a bad value of the options that a class itself declares."""
    __pydantic_config__: ClassVar = {"extra": "forbid", "hide_input_in_errors": True}

    def __post_init__(self) -> None:
        for name in declarations(self):
            setattr(self, name, checked(type(self), name, getattr(self, name)))

    @classmethod
    def of(cls, source: object) -> Self:
        """These options, from the attributes of an estimator or of a wider set of options."""
        return cls(**{f.name: getattr(source, f.name) for f in fields(cls)})


def checked(kind: type, name: str, value: Any) -> Any:
    """`value` as the option holds it. Raises if the option does not take it."""
    declared, hints = declarations(kind)[name], alternatives(kind, name)
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if value is None and kind.__dataclass_fields__[name].default == ():  # type: ignore[attr-defined]
        return ()
    # Where one name or several will do, it is held as several.
    for hint in sorted(hints, key=lambda hint: hint is str):
        if taken := _taken(hint, declared, value):
            return taken[0]
    *others, last = [text for hint in hints for text in _wanted(hint, declared)]
    wanted = f"{', '.join(others)} or {last}" if others else last
    owner = next(base for base in kind.__mro__ if name in inspect.get_annotations(base))
    refusal = getattr(owner, "refusal", DataError)
    raise refusal(Message(Option(name), f" must be {wanted}, not {value!r}."))


def _taken(hint: Any, declared: Declaration, value: Any) -> list[Any]:
    """The plain value, or nothing if it is not of this type."""
    origin = get_origin(hint)
    if origin is Literal:
        return [str(value)] if isinstance(value, str) and value in get_args(hint) else []
    if hint in (int, float):
        fits = isinstance(value, Integral if hint is int else Real) and _within(declared, value)
        return [value] if fits else []
    if origin is Mapping:
        pairs = list(value.items()) if hasattr(value, "items") else []
        fits = bool(pairs) and all(
            _within(declared, weight) and weight < inf for _, weight in pairs
        )
        return [{as_text(name): float(weight) for name, weight in pairs}] if fits else []
    if value is None:
        return [None] if hint is NoneType else []
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    if hint == Sequence[float]:
        with suppress(TypeError, ValueError):
            return [tuple(map(float, value if several else [value]))]
        return []
    if origin is Sequence:
        return [tuple(map(as_text, value if several else [value]))]
    if hint is str:
        return [] if several else [as_text(value)]
    return [bool(value)] if hint is bool and not several and value in (0, 1) else []


def _within(declared: Declaration, value: Any) -> bool:
    least, above, most = declared.least, declared.above, declared.most
    if isinstance(value, bool) or not isinstance(value, Real):
        return False
    number = float(value)
    return (least is None or number >= least) and (
        (-inf if above is None else above) < number <= (inf if most is None else most)
    )


def _wanted(hint: Any, declared: Declaration) -> list[str]:
    if get_origin(hint) is Literal:
        return list(map(repr, get_args(hint)))
    if hint == Sequence[float]:
        return ["numbers"]
    limits = {" from": declared.least, " above": declared.above, " to": declared.most}
    span = "".join(f"{word} {limit:g}" for word, limit in limits.items() if limit is not None)
    words: dict[Any, list[str]] = {
        bool: ["True", "False"],
        int: [f"a whole number{span}"],
        float: [f"a number{span}"],
        str: ["one name"],
        Mapping: [f"a weight{span} for each {declared.weighs}"],
    }
    return words.get(get_origin(hint) or hint, [])


def documented(doc: str | None, kind: Any) -> str:
    """A NumPy docstring with the options' entries in place of its line `{options}`."""
    entries = [
        f"{name} : {' or '.join(_type_names(kind, name))}\n"
        + textwrap.indent(textwrap.fill(declared.help, 92), "    ")
        for name, declared in declarations(kind).items()
    ]
    return inspect.cleandoc(doc or "").replace("{options}", "\n".join(entries))


def _type_names(kind: type, name: str) -> Iterable[str]:
    for hint in alternatives(kind, name):
        origin = get_origin(hint)
        if origin is Literal:
            yield from (f'"{value}"' for value in get_args(hint))
        else:
            names = {NoneType: "None", Sequence: "list", Mapping: "mapping"}
            yield names.get(origin or hint, hint.__name__)


def with_keywords(function: Callable[..., T], kind: Any, given: bool = False) -> Callable[..., T]:
    """`function`, taking each of the options of `kind` in place of its parameter `options`.

    With `given`, every default is None, and `options` is a dictionary of the others.
    """
    declared = inspect.signature(kind).parameters
    outer = inspect.signature(function)
    flat: list[inspect.Parameter] = []
    for name, parameter in outer.parameters.items():
        if name != "options":
            flat.append(parameter)
        elif given:
            flat += [p.replace(default=None) for p in declared.values()]
        else:
            flat += declared.values()
    signature = outer.replace(parameters=sorted(flat, key=lambda parameter: parameter.kind))

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        bound = signature.bind(*args, **kwargs)
        chosen = {name: bound.arguments.pop(name) for name in declared if name in bound.arguments}
        options = {k: v for k, v in chosen.items() if v is not None} if given else kind(**chosen)
        return function(*bound.args, options=options, **bound.kwargs)

    call.__signature__ = signature  # type: ignore[attr-defined]
    call.__doc__ = documented(function.__doc__, kind)
    return call


def taking(
    kind: Callable[P, Kind],
) -> Callable[[Callable[[First, Kind], T]], Callable[Concatenate[First, P], T]]:
    """`with_keywords` for a function of one value and `options`, in a way that mypy can follow."""
    return lambda function: with_keywords(function, kind)
