"""`lifestream verify`."""

from __future__ import annotations

from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from lifestream.cli import show
from lifestream.cli.options import Computing, JsonOption, StoreArgument, opened, option
from lifestream.core.wording import counted

if TYPE_CHECKING:
    from lifestream.pipeline.maintenance.verify import Verified


def verify(
    store: StoreArgument,
    computing: Computing,
    repair: Annotated[
        bool, option(None, "Mend the log, and drop what can be computed again.", "--repair")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Read the whole store, and name every damaged file with its remedy.

    It checks the log, all checksums, each shard's counts and content hash, and the stored moments
    against their rows. The exit status is 1 if damage remains.
    """
    from lifestream.pipeline.maintenance.verify import verify as step

    with opened(store, computing) as context:
        result = step(context, repair=repair)
    if json:
        show.as_json(result.to_dict())
    else:
        _show(result)
    if not result.ok:
        owners = dict.fromkeys(damage.owner for damage in result.damage if not damage.repaired)
        first, more = next(iter(owners)), f" and {len(owners) - 1:,} more" * (len(owners) > 1)
        show.error(f"The store is damaged, in {first}{more}.")
        raise typer.Exit(1)


def _show(result: Verified) -> None:
    for (owner, remedy, repaired), same in groupby(
        result.damage, lambda damage: (damage.owner, damage.remedy, damage.repaired)
    ):
        show.line(f"Repaired {owner}:" if repaired else f"Damage to {owner}:", "bold")
        for damage in same:
            show.line(f"  {damage.file} {damage.problem}.")
        show.line(f"  {remedy}")
    verdict = "No damage remains." if result.damage else "All is sound."
    show.line(
        f"Checked {counted(result.commits, 'commit')}, {counted(result.shards, 'shard')} "
        f"and {counted(result.folders, 'folder')}, "
        f"and {result.recomputed:,} moments against their rows."
        + (f" {verdict}" if result.ok else ""),
        "bold",
    )
