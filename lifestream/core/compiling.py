"""Compiling the loops that NumPy cannot vectorise. Importing this loads Numba, which is slow."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numba

_Function = TypeVar("_Function", bound=Callable[..., object])


def compiled(function: _Function) -> _Function:
    """The function in machine code, which is cached on disk and runs without the GIL."""
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No folder is writable, as in a read-only container.
        return numba.njit(**options)(function)
