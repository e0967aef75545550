"""Notes and errors that name options, as values that each interface words in its own way.

One option is `no_state=True` in Python, `--no-state` in a command and `no_state = true` in a
config file. Code that mentions one therefore builds a `Message` around an `Option`:

    InputError(Message("If the state is hidden, pass ", Option("no_state", True), "."))
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias


@dataclass(frozen=True)
class Option:
    """An option by its name in Python, with the value to give it if the message has one in mind."""

    name: str
    value: str | int | float | bool | tuple[str, ...] | None = None


Spelling: TypeAlias = Callable[[Option], str]


def as_keyword(option: Option) -> str:
    """An option as a Python caller would write it."""
    return f"{option.name}=" + ("" if option.value is None else repr(option.value))


class Message(str):
    """Text that is worded for Python, and keeps its parts so that `worded` can word it anew.

    `str(message)` and `str(InputError(message))` give the message itself. An f-string gives plain
    text, so extend a message by making it a part of another.
    """

    parts: tuple[str | Option, ...]

    def __new__(cls, *parts: str | Option) -> Self:
        flat = [one for p in parts for one in (p.parts if isinstance(p, Message) else [p])]
        self = super().__new__(cls, _spelt(flat, as_keyword))
        self.parts = tuple(flat)
        return self

    def __str__(self) -> str:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Message, self.parts


def joined(separator: str, texts: Iterable[str | Option]) -> Message:
    """`separator.join(texts)`, keeping the options in them."""
    return Message(*[part for text in texts for part in (separator, text)][1:])


def decodable(text: str | bytes) -> str:
    """Text that can be stored and printed: bytes that are not UTF-8 are spelt out, as `\\xff`.

    Python keeps such bytes in file names and arguments as surrogates, which nothing can encode.
    """
    data = text if isinstance(text, bytes) else text.encode(errors="surrogateescape")
    return data.decode(errors="backslashreplace")


def worded(text: str, spelling: Spelling) -> str:
    """The text, with any options in it spelt as one interface spells them."""
    return _spelt(text.parts, spelling) if isinstance(text, Message) else text


def _spelt(parts: Iterable[str | Option], spelling: Spelling) -> str:
    return "".join(spelling(part) if isinstance(part, Option) else part for part in parts)
