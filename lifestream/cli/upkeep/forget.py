"""`lifestream forget`."""

from __future__ import annotations

from typing import Annotated

import typer

from lifestream.cli import show
from lifestream.cli.options import Computing, JsonOption, StoreArgument, opened, option
from lifestream.core.wording import counted, listed


def forget(
    store: StoreArgument,
    computing: Computing,
    state: Annotated[str | None, option("NAME", "Forget this state.", "--state")] = None,
    shard: Annotated[int | None, option("N", "Forget this shard.")] = None,
    keep_models: Annotated[
        bool, typer.Option("--keep-models", help="Only mark the models that learned from the rows.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Delete a state's or a shard's rows, moments and samples from the disk, for good.

    Models that learned from them are deleted too, and the current one is fitted again without
    them. If it is interrupted, run it again.
    """
    from lifestream.pipeline.maintenance.forget import forget as step

    with opened(store, computing) as context:
        result = step(context, state=state, shard=shard, keep_models=keep_models)
    if json:
        show.as_json(result.to_dict())
    elif result.rows:
        removed, rewritten = len(result.removed), len(result.rewritten)
        done = [f"removed {counted(removed, 'shard')}"] * bool(removed)
        done += [f"wrote {counted(rewritten, 'shard')} again without them"] * bool(rewritten)
        show.line(f"Forgot {counted(result.rows, 'row')}: {', and '.join(done)}.", "bold")
    else:
        show.line("Finished the `forget` that was interrupted.", "bold")
    if not json and result.deleted_models:
        numbers = ", ".join(map(str, result.deleted_models))
        show.line(f"Deleted the models that learned from them: {numbers}.")
    if not json and result.model:
        show.line(f"Fitted model {result.model} without them, and made it current.")
    show.notes(result.notes)
    if result.sources:
        files = listed(result.sources, 3)
        show.notes([f"The rows are still in {files}, and `ingest` can bring them back."])
