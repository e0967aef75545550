"""`lifestream ingest`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from lifestream.cli import show
from lifestream.cli.declared import Given
from lifestream.cli.options import (
    Computing,
    FilesArgument,
    JsonOption,
    StoreArgument,
    opened,
)
from lifestream.core.wording import counted
from lifestream.pipeline.options import IngestOptions

if TYPE_CHECKING:
    from lifestream.pipeline.ingest.step import Ingested


def ingest(
    store: StoreArgument,
    files: FilesArgument,
    options: Annotated[Given, IngestOptions],
    computing: Computing,
    json: JsonOption = False,
) -> None:
    """Add state-tagged files to a store, making it if need be.

    Every column of numbers or of a few categories is a feature, unless it has another role. Gaps
    are kept. The store remembers the roles, and counts a file once however often it is given. If
    some files are bad, the good ones are still added.
    """
    from lifestream.pipeline.ingest.step import ingest as step

    with opened(store, computing) as context:
        result = step(context, *files, **options, errors="report")
    if json:
        show.as_json(result.to_dict())
    else:
        show_ingested(result)
    show.notes(note for file in result.files for note in file.notes)
    new = any(file.outcome == "added" and not file.message for file in result.files)
    if options.get("changed") == "replace" and new and not any(f.replaced for f in result.files):
        show.notes(["Nothing was replaced: --replace goes by path. `forget` removes other rows."])
    result.raise_refusals()


def _some(columns: Sequence[str], most: int = 30) -> str:
    if len(columns) <= most:
        return ", ".join(columns)
    return f"{', '.join(columns[: most - 1])} … {columns[-1]} ({len(columns):,} in all)"


def show_ingested(result: Ingested) -> None:
    taken = [file for file in result.files if file.outcome != "refused"]
    if not taken:
        return
    if result.roles:
        roles = [(role.capitalize(), _some(columns)) for role, columns in result.roles.items()]
        show.table(["Role", "Columns"], roles)
        show.line("")
    rows = [
        (
            f.source,
            f.outcome,
            f.shard,
            f.rows,
            "; ".join(filter(None, [f.message, f"{f.dropped:,} rows dropped" * bool(f.dropped)])),
        )
        for f in taken
    ]
    show.table(["File", "Outcome", "Shard", "Rows", ""], rows)
    dropped = sum(file.dropped for file in taken)
    duplicates = sum(file.outcome == "duplicate" for file in taken)
    remarks = f" Dropped {dropped:,} as not finite." if dropped else ""
    remarks += f" Skipped {counted(duplicates, 'file')} already in the store." if duplicates else ""
    show.line(f"Added {result.rows:,} rows.{remarks}", "bold")
