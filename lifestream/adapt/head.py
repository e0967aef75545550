"""The interface of whatever turns features into outputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from lifestream.core.arrays import Array, Rows

if TYPE_CHECKING:
    from lifestream.adapt.linear import Linear


class Head(ABC):
    """A fitted map from (rows, features) to (rows, outputs): logits, or numeric targets.

    A new head is a frozen dataclass with `__call__`, declared as `class Trees(Head, kind="trees")`.
    Its fields are its stored form, and `kind` is the name under which it is read back, so a module
    that loads heads must import it.
    """

    stored_kinds: ClassVar[dict[str, type[Head]]] = {}

    def __init_subclass__(cls, kind: str) -> None:
        Head.stored_kinds[kind] = cls

    @abstractmethod
    def __call__(self, X: Rows) -> Array: ...

    def after(self, first: Linear) -> Head:
        """The head that applies `first`, and then this one."""
        return Chain((first, self))


@dataclass(frozen=True, eq=False)
class Chain(Head, kind="chain"):
    """Each of the `steps` applied to the outputs of the one before."""

    steps: tuple[Head, ...]

    def __call__(self, X: Rows) -> Array:
        for step in self.steps:
            X = step(X)
        return X
