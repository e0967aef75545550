"""Where and how to compute, as plain data for flow parameters and the config's `[compute]`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Self

from pydantic import model_validator

from lifestream.compute.budget import parse_size
from lifestream.compute.config import ClusterConfig
from lifestream.compute.connecting import connected
from lifestream.compute.progress import Progress, no_progress
from lifestream.compute.runner import Compute
from lifestream.pipeline.context import Context
from lifestream.pipeline.options import Computing
from lifestream_storage.errors import InputError
from lifestream_storage.format.repository import Repository


class ComputeOptions(ClusterConfig, Computing):
    """A cluster, if any, and the options of `Computing`."""

    @model_validator(mode="after")
    def _acceptable(self) -> Self:
        Computing.of(self)
        if self.workers is not None and (self.scheduler or self.slurm):
            raise InputError("workers sets this machine's threads, so not with a cluster.")
        if self.memory is not None:
            parse_size(self.memory)
        return self

    @contextmanager
    def opened(self, store: str, progress: Progress = no_progress) -> Iterator[Context]:
        repository = Repository(store)
        with (
            connected(self) as client,
            closing(Compute(client, self.workers, self.memory, progress)) as compute,
        ):
            yield Context(repository, compute, self.precision)
