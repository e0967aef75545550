"""`lifestream clean`."""

from __future__ import annotations

from typing import Annotated

from rich import filesize

from lifestream.cli import show
from lifestream.cli.options import JsonOption, StoreArgument, opened, option
from lifestream.core.wording import counted


def clean(
    store: StoreArgument,
    grace_hours: Annotated[
        float, option("HOURS", "Spare uncommitted data that is newer than this.")
    ] = 24,
    json: JsonOption = False,
) -> None:
    """Delete superseded data, and whatever killed commands left behind.

    It is safe at any time. At worst, a running command repeats some of its work.
    """
    from lifestream.pipeline.maintenance.clean import clean as step

    with opened(store) as context:
        result = step(context, grace_hours)
    if json:
        show.as_json(result.to_dict())
        return
    show.line(
        f"Deleted {counted(result.folders, 'folder')}, of {filesize.decimal(result.bytes)}.", "bold"
    )
    if result.spared:
        show.line(
            f"Spared {counted(result.spared, 'uncommitted folder')}. --grace-hours 0 spares none."
        )
