"""The ingest step: files become shards, a few at a time, each whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal

from xxhash import xxh3_64_hexdigest

from lifestream.core.errors import listed
from lifestream.pipeline import schema
from lifestream.pipeline.admission import Admission, Changed, IngestedFile, skipped
from lifestream.pipeline.context import Context
from lifestream.pipeline.progress import Advance
from lifestream.pipeline.staging import Reading, Staged, block_size, stage
from lifestream_storage.catalogue import Catalogue, Change
from lifestream_storage.errors import InputError
from lifestream_storage.reading import expand, fingerprint
from lifestream_storage.repository import Repository
from lifestream_storage.roles import Roles
from lifestream_storage.shards import shards_of
from lifestream_storage.sweep import sweep_superseded

_FILES_PER_SLOT = 8
"""Between two commits. A kill costs at most this much work."""
_MESSAGES_SHOWN = 5


@dataclass(frozen=True)
class Ingested:
    """What became of each input, in the order given."""

    files: tuple[IngestedFile, ...]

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
        if more := messages[_MESSAGES_SHOWN:]:
            messages[_MESSAGES_SHOWN:] = [f"… and {len(more):,} more."]
        if taken := len(self.files) - len(self.refused):
            messages.append(f"The other {taken:,} file(s) are in the store.")
        raise InputError("\n".join(messages))

    def to_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "files": [asdict(file) for file in self.files]}


def ingest(
    context: Context,
    *sources: Any,
    state_column: str | None = None,
    state: str | None = None,
    state_from: Literal["filename", "hour", "day", "month"] | None = None,
    no_state: bool = False,
    target: str | Sequence[str] = (),
    target_type: Literal["class", "numeric"] | None = None,
    time_column: str | None = None,
    sequence_column: str | None = None,
    exclude: str | Sequence[str] = (),
    drop_nonfinite: bool = False,
    decimal: str | None = None,
    changed: Changed = "refuse",
    allow_duplicate: bool = False,
    errors: Literal["raise", "report"] = "raise",
) -> Ingested:
    """Add rows to the store, making it if need be. Repeating a call changes nothing.

    The store remembers the columns' roles, so later calls need not give them.

    Parameters
    ----------
    sources
        Files, folders, globs and URLs; or NumPy, pandas, Dask and xarray objects.
    state_column, state, state_from, no_state
        Where the state comes from: a column; one name for all rows; the file's name, or a period
        of `time_column`; or nowhere, if it is hidden.
    target, target_type
        The column to predict, or several numeric ones, and whether it holds classes.
    time_column, sequence_column
        The rows' order, and the separate series that they form.
    exclude
        Columns to leave out.
    drop_nonfinite
        Drop and count rows with a missing or infinite value, rather than refuse the input.
    decimal
        The decimal mark of text files, where their numbers do not show it.
    changed
        What a known path with new content means: its rows "replace" the earlier ones, or "add"
        to them.
    allow_duplicate
        Take rows that the store already holds under other states or targets.
    errors
        The good inputs are committed either way. With "raise", refused ones then raise
        `InputError`; with "report", they are only listed in the result.
    """
    if changed not in ("refuse", "replace", "add") or errors not in ("raise", "report"):
        raise InputError("changed must be refuse, replace or add, and errors raise or report.")
    given = Roles(
        state_column=state_column,
        state=None if state is None else str(state),
        state_from=state_from,
        target=_several(target),
        target_type=target_type,
        time_column=time_column,
        sequence_column=sequence_column,
        exclude=_several(exclude),
    )
    repository, compute = context.repository, context.compute
    waiting, files = _inputs(sources), []
    block_bytes, _ = block_size(compute)
    try:
        compute.require_paths(waiting)
        with compute.progress("Reading rows", None) as advance:
            while waiting:
                stored = schema.stored_roles(repository.read(may_be_new=True))
                roles = schema.resolve(stored, given, stateless=no_state)
                _refuse_lost_features(roles)
                reading = Reading(roles, drop_nonfinite, decimal, block_bytes)
                # The first good file settles the columns, to which all others are aligned.
                count = _FILES_PER_SLOT * compute.slots() if stored else 1
                wave = _Wave(context, reading, changed, allow_duplicate, advance)
                files += repository.retrying(partial(wave.run, waiting[:count]))
                waiting = waiting[count:]
    finally:
        if not files or all(file.outcome == "refused" for file in files):
            repository.backend.prune()
    if changed == "replace" and any(file.outcome != "refused" for file in files):
        sweep_superseded(repository, grace=0)
    result = Ingested(tuple(files))
    if errors == "raise":
        result.raise_refusals()
    return result


@dataclass(frozen=True)
class _Wave:
    """Inputs that are staged in parallel, and then committed together."""

    context: Context
    reading: Reading
    changed: Changed
    allow_duplicate: bool
    advance: Advance

    def run(self, sources: Sequence[Any]) -> list[IngestedFile]:
        repository = self.context.repository
        shards = shards_of(repository.read(may_be_new=True)).values()
        known = {(shard.source, shard.fingerprint): shard for shard in shards}
        done: dict[int, IngestedFile] = {}
        marks = {i: self._mark(s) for i, s in enumerate(sources) if isinstance(s, str)}
        for i, mark in marks.items():
            if mark and self.changed != "replace" and (sources[i], mark) in known:
                done[i] = skipped(sources[i], known[sources[i], mark])

        unread = [i for i in range(len(sources)) if i not in done]
        staged: dict[int, Staged] = {}
        for i, result in zip(
            unread, self._stage(repository, [sources[i] for i in unread]), strict=True
        ):
            path = sources[i] if i in marks else None
            if isinstance(result, InputError):
                done[i] = IngestedFile(path, "refused", message=str(result))
            else:
                shard = replace(result.shard, source=path, fingerprint=marks.get(i, ""))
                staged[i] = replace(result, shard=shard)

        def decide(catalogue: Catalogue) -> Change:
            admission = Admission(catalogue, self.changed, self.allow_duplicate)
            done.update({i: admission.admit(one) for i, one in staged.items()})
            return admission.change

        folders = [path for one in staged.values() for path in one.shard.folders.values()]
        repository.commit_or_discard(folders, decide)
        return [done[i] for i in range(len(sources))]

    def _stage(self, repository: Repository, sources: list[Any]) -> list[Staged | InputError]:
        return self.context.compute.map(
            partial(stage, repository, self.reading),
            sources,
            need=block_size(self.context.compute)[1],
            advance=self.advance,
            size=lambda source: 0,
        )

    def _mark(self, source: str) -> str:
        """Changes with the file, and with whatever decides its rows' states."""
        roles = self.reading.roles
        how = roles.state_column, roles.state, roles.state_from, roles.target, self.reading.decimal
        with suppress(InputError):  # the reader will say what is wrong
            if token := fingerprint(source):  # a server without ETags gives none
                return f"{token}/{xxh3_64_hexdigest(ascii(how).encode())}"
        return ""


def _refuse_lost_features(roles: Roles) -> None:
    """Known files are not read again, so the reader would not see that an option has no effect."""
    single = roles.state_column, roles.time_column, roles.sequence_column
    named = {*roles.exclude, *roles.target, *single}
    if clash := [name for name in roles.features or () if name in named]:
        raise InputError(
            f"The store has {listed(clash)} among its features, which cannot be excluded or take "
            "another role. Start a new store to change the features."
        )


def _inputs(sources: Sequence[Any]) -> list[Any]:
    flat = [one for s in sources for one in (s if isinstance(s, list | tuple) else [s])]
    if not flat:
        raise InputError("Name at least one file to ingest.")
    if all(isinstance(one, str | os.PathLike) for one in flat):
        return list(expand([os.fspath(one) for one in flat]))
    if any(isinstance(one, str | os.PathLike) for one in flat):
        raise InputError("Ingest files and arrays in separate calls.")
    return flat


def _several(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
