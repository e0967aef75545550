"""The steps' options as plain data, for flow parameters and the tables of a config file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from lifestream.compute.budget import parse_size
from lifestream.compute.config import ClusterConfig
from lifestream.compute.connecting import connected
from lifestream.compute.progress import Progress, no_progress
from lifestream.compute.runner import Compute
from lifestream.core.settings import Settings
from lifestream.pipeline.context import Context
from lifestream.pipeline.models.training_rows import Choice
from lifestream_storage.errors import InputError
from lifestream_storage.format.repository import Repository
from lifestream_storage.roles import Roles


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class IngestOptions(Options):
    """The keywords of `Store.ingest`."""

    state_column: str | None = None
    state: str | None = None
    state_from: Literal["filename", "hour", "day", "month"] | None = None
    no_state: bool = False
    target: str | list[str] = []
    target_type: Literal["class", "numeric"] | None = None
    time_column: str | None = None
    sequence_column: str | None = None
    exclude: str | list[str] = []
    drop_nonfinite: bool = False
    decimal: Literal[".", ","] | None = None
    changed: Literal["refuse", "replace", "add"] = "refuse"
    allow_duplicate: bool = False
    keep_rows: bool = True

    def roles(self) -> Roles:
        given = self.model_dump(include=set(Roles.__annotations__))
        for key in ("target", "exclude"):
            given[key] = (given[key],) if isinstance(given[key], str) else tuple(given[key])
        return Roles(**given)


class FitOptions(Options):
    """The keywords of `Store.fit` that stay the same from one fit to the next."""

    n_components: int | str = "auto"
    conditional: bool = False
    rank: int | None = None
    shrinkage: float | str = "auto"
    priors: str | dict[str, float] = "rows"
    method: Literal["standardised", "paper"] = "standardised"
    window: int | None = None
    half_life: float | None = None

    def settings(self) -> Settings:
        return Settings(**self.model_dump(exclude={"window", "half_life"}))

    def choice(self) -> Choice:
        return Choice(window=self.window, half_life=self.half_life)

    @model_validator(mode="after")
    def _acceptable(self) -> Self:
        self.settings()
        self.choice()
        return self


class ComputeOptions(ClusterConfig):
    """Where and how to compute."""

    workers: int | None = None
    memory: int | str | None = None
    precision: Literal["auto", "float32", "float64"] = "auto"

    @model_validator(mode="after")
    def _acceptable(self) -> Self:
        if self.workers is not None and self.workers < 1:
            raise InputError(f"workers must be at least 1, not {self.workers}.")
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


Kind = TypeVar("Kind", bound=BaseModel)


def from_arguments(kind: type[Kind], arguments: Mapping[str, Any]) -> Kind:
    """For the command line, which has checked the types already."""
    try:
        return kind(**arguments)
    except ValidationError as error:
        first = error.errors()[0]
        own = first.get("ctx", {}).get("error")
        raise InputError(str(own or f"{first['loc'][0]}: {first['msg']}.")) from None
