"""What every step takes first."""

from __future__ import annotations

from dataclasses import dataclass

from lifestream.compute.runner import Compute
from lifestream.core.summarising.precision import Precision
from lifestream_storage.format.repository import Repository


@dataclass(frozen=True)
class Context:
    """A store, and where and how to compute on it. Tasks take only the repository."""

    repository: Repository
    compute: Compute
    precision: Precision = "auto"

    def __post_init__(self) -> None:
        if self.compute.cluster:
            self.compute.cluster.store = self.repository
