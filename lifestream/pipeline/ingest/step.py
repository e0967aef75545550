"""The ingest step: files become shards, a few at a time, each whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from lifestream.core.options import with_keywords
from lifestream.core.wording import counted
from lifestream.pipeline.context import Context, Result
from lifestream.pipeline.ingest.admission import IngestedFile
from lifestream.pipeline.ingest.commit_group import CommitGroup
from lifestream.pipeline.ingest.staging import Reading
from lifestream.pipeline.ingest.summary_file import is_summary_file
from lifestream.pipeline.options import IngestOptions
from lifestream.pipeline.records import schema
from lifestream.pipeline.records.erasures import erase
from lifestream.pipeline.streaming import block_size
from lifestream_storage.errors import InputError
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SHARDS
from lifestream_storage.format.sweep import sweep_superseded
from lifestream_storage.messages import Message, Option, joined
from lifestream_storage.reading import expand

_MESSAGES_SHOWN = 5


@dataclass(frozen=True)
class Ingested(Result):
    """What became of each input, in the order given."""

    files: tuple[IngestedFile, ...]
    roles: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The columns of each role, if this call began the store."""

    @property
    def rows(self) -> int:
        """How many rows the store gained."""
        return sum(file.rows for file in self.files)

    @property
    def refused(self) -> list[IngestedFile]:
        return [file for file in self.files if file.outcome == "refused"]

    def raise_refusals(self) -> None:
        """Raise `InputError` if any input was refused."""
        messages = list(dict.fromkeys(file.message for file in self.refused))
        if not messages:
            return
        remedies = [_excluded(message) for message in messages]
        if more := messages[_MESSAGES_SHOWN:]:
            messages[_MESSAGES_SHOWN:] = [f"… and {len(more):,} more."]
        if taken := len(self.files) - len(self.refused):
            messages.append(f"The store holds the other {counted(taken, 'file')}.")
        if len(set(filter(None, remedies))) > 1:
            every = tuple(dict.fromkeys(name for names in remedies for name in names))
            store = "a new store" if taken else "the store"
            messages.append(
                Message(f"For all these files, begin {store} with ", Option("exclude", every))
            )
        raise InputError(joined("\n", messages))

    def to_dict(self) -> dict[str, Any]:
        return {"rows": self.rows} | super().to_dict()


def _excluded(message: str) -> tuple[str, ...]:
    """The columns that a refusal offers to leave out."""
    options = [part for part in getattr(message, "parts", ()) if isinstance(part, Option)]
    return next(
        (o.value for o in options if o.name == "exclude" and isinstance(o.value, tuple)), ()
    )


@partial(with_keywords, kind=IngestOptions)
def ingest(
    context: Context,
    *sources: Any,
    options: IngestOptions,
    errors: Literal["raise", "report"] = "raise",
) -> Ingested:
    """Add rows to the store, making it if need be. Repeating a call changes nothing.

    The store remembers the columns' roles, so later calls need not give them.

    Parameters
    ----------
    sources
        Files, folders, globs and URLs; or NumPy, pandas, Dask and xarray objects. A file from
        `lifestream summarize` brings its own states and target.
    {options}
    errors
        The good inputs are committed either way. With "raise", refused ones then raise
        `InputError`; with "report", they are only listed in the result.

    Returns
    -------
    Ingested
    """
    if errors not in ("raise", "report"):
        raise InputError(f"errors must be 'raise' or 'report', not {errors!r}.")
    result = ingest_inputs(context, sources, options, restore=True)
    if errors == "raise":
        result.raise_refusals()
    return result


def ingest_inputs(
    context: Context, sources: Sequence[Any], options: IngestOptions, *, restore: bool
) -> Ingested:
    """`ingest`. Without `restore`, a file with unchanged rows never brings forgotten ones back."""
    given, no_state, changed = options.roles(), options.no_state, options.changed
    repository, compute, inputs = context.repository, context.compute, _inputs(sources)
    if not schema.names_state(given) and all(map(is_summary_file, inputs)):
        no_state = True
    how = Reading(
        given,
        options.drop_nonfinite,
        options.decimal,
        block_size(compute)[0],
        options.drop_unlabelled,
    )
    is_new = schema.stored_roles(repository.read(may_be_new=True)) is None
    files: dict[int, IngestedFile] = {}
    try:
        compute.require_paths(inputs)
        with compute.progress("Reading rows", None) as advance:
            group = CommitGroup(context, how, no_state, options, restore, advance)
            waiting = list(range(len(inputs)))
            while waiting:
                done = repository.retrying(partial(group.run, [inputs[i] for i in waiting]))
                files.update(zip(waiting, done, strict=False))
                waiting = waiting[len(done) :]
                if not waiting and changed == "replace":
                    waiting, group = _orphaned(repository, files), replace(group, restore=True)
    finally:
        if all(file.outcome in ("refused", "empty") for file in files.values()):
            repository.backend.prune()
    if not erase(repository) and changed == "replace" and repository.read(may_be_new=True).version:
        sweep_superseded(repository, grace=0)
    roles = schema.stored_roles(repository.read(may_be_new=True)) if is_new else None
    return Ingested(tuple(files.values()), schema.by_role(roles) if roles else {})


def _orphaned(repository: Repository, files: dict[int, IngestedFile]) -> list[int]:
    """Duplicates of a shard that a later input replaced, as when files are renamed in rotation."""
    shards = repository.read(may_be_new=True)[SHARDS]
    return [
        i
        for i, file in files.items()
        if file.outcome == "duplicate" and file.shard and file.shard not in shards
    ]


def _inputs(sources: Sequence[Any]) -> list[Any]:
    flat = [one for s in sources for one in (s if isinstance(s, list | tuple) else [s])]
    if not flat:
        raise InputError("Name at least one file to ingest.")
    if all(isinstance(one, str | os.PathLike) for one in flat):
        return list(expand([os.fspath(one) for one in flat]))
    if any(isinstance(one, str | os.PathLike) for one in flat):
        raise InputError("Ingest files and arrays in separate calls.")
    return flat
