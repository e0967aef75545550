"""`lifestream ingest`."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from lifestream.cli import show
from lifestream.cli.options import (
    Computing,
    FilesArgument,
    JsonOption,
    StoreArgument,
    grouped,
    opened,
    option,
)
from lifestream.core.wording import counted
from lifestream_storage.errors import InputError

if TYPE_CHECKING:
    from lifestream.pipeline.ingest.step import Ingested

_STATE, _COLUMNS, _READING, _KNOWN = "The state", "Other columns", "Reading", "Rows already known"


@dataclass(frozen=True)
class Columns:
    """The columns' roles."""

    state_column: Annotated[
        str | None, option("COLUMN", "The column, or key=value folder, with the state.", _STATE)
    ] = None
    state: Annotated[str | None, option("NAME", "One state for every row.", _STATE, "--state")] = (
        None
    )
    state_from: Annotated[
        Literal["filename", "hour", "day", "month"] | None,
        option(None, "The file's name, or a period of --time-column.", _STATE),
    ] = None
    target: Annotated[
        list[str] | None,
        option("COLUMN", "What is predicted. Repeat for several numbers.", _COLUMNS),
    ] = None
    target_type: Annotated[
        Literal["class", "numeric"] | None,
        option(None, "By default, judged by its values.", _COLUMNS),
    ] = None
    time_column: Annotated[str | None, option("COLUMN", "When each row was taken.", _COLUMNS)] = (
        None
    )
    exclude: Annotated[
        list[str] | None, option("COLUMN", "Leave this column out. Can be repeated.", _COLUMNS)
    ] = None

    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Parsing:
    """How cells become numbers."""

    drop_nonfinite: Annotated[
        bool,
        option(
            None,
            "Drop and count rows with a missing or infinite value.",
            _READING,
            "--drop-nonfinite",
        ),
    ] = False
    decimal: Annotated[
        str | None, option("MARK", "The decimal mark of text files, if it is ambiguous.", _READING)
    ] = None


@dataclass(frozen=True)
class Storing:
    """What only a store has to decide."""

    no_state: Annotated[
        bool, option(None, "The state is hidden: see `lifestream hmm`.", _STATE, "--no-state")
    ] = False
    sequence_column: Annotated[
        str | None, option("COLUMN", "The series that each row belongs to.", _COLUMNS)
    ] = None
    replace: Annotated[
        bool, option(None, "A changed file replaces its earlier rows.", _KNOWN, "--replace")
    ] = False
    add: Annotated[
        bool, option(None, "A changed file adds to its earlier rows.", _KNOWN, "--add")
    ] = False
    allow_duplicate: Annotated[
        bool,
        option(None, "Take rows already held under other states.", _KNOWN, "--allow-duplicate"),
    ] = False
    no_rows: Annotated[
        bool,
        option(None, "Store only moments: enough for `fit` and `check`.", _READING, "--no-rows"),
    ] = False

    def arguments(self) -> dict[str, Any]:
        given = asdict(self)
        given["keep_rows"] = not given.pop("no_rows")
        replace, add = given.pop("replace"), given.pop("add")
        if replace and add:
            raise InputError("Give --replace or --add, but not both.")
        return given | {"changed": "replace" if replace else "add" if add else "refuse"}


@grouped
def ingest(
    store: StoreArgument,
    files: FilesArgument,
    columns: Columns,
    parsing: Parsing,
    storing: Storing,
    computing: Computing,
    json: JsonOption = False,
) -> None:
    """Add state-tagged files to a store, making it if need be.

    Every numeric column without another role is a feature. The store remembers the roles, and
    counts a file once however often it is given. If some files are bad, the good ones are still
    added.
    """
    from lifestream.pipeline.ingest.step import ingest as step

    arguments = columns.arguments() | asdict(parsing) | storing.arguments()
    with opened(store, computing) as context:
        result = step(context, *files, **arguments, errors="report")
    if json:
        show.as_json(result.to_dict())
    else:
        show_ingested(result)
    show.notes(note for file in result.files for note in file.notes)
    outcomes = {file.outcome for file in result.files}
    if storing.replace and "added" in outcomes and "replaced" not in outcomes:
        show.notes(["Nothing was replaced: --replace goes by path. `forget` removes other rows."])
    result.raise_refusals()


def show_ingested(result: Ingested) -> None:
    taken = [file for file in result.files if file.outcome != "refused"]
    if not taken:
        return
    rows = [
        (
            f.source,
            f.outcome,
            f.shard,
            f.rows,
            f"{f.dropped:,} rows dropped" if f.dropped else f.message,
        )
        for f in taken
    ]
    show.table(["File", "Outcome", "Shard", "Rows", ""], rows)
    dropped = sum(file.dropped for file in taken)
    duplicates = sum(file.outcome == "duplicate" for file in taken)
    remarks = f" Dropped {dropped:,} as not finite." if dropped else ""
    remarks += f" Skipped {counted(duplicates, 'file')} already in the store." if duplicates else ""
    show.line(f"Added {result.rows:,} rows.{remarks}", "bold")
