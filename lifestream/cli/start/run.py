"""`lifestream run`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from lifestream.cli import show
from lifestream.cli.declared import Given
from lifestream.cli.learning.fit import show_model
from lifestream.cli.learning.ingest import show_ingested
from lifestream.cli.options import Computing, FilesArgument, JsonOption, StoreArgument
from lifestream.cli.watching.check import show_check
from lifestream.pipeline.options import FitOptions, IngestOptions
from lifestream_storage.errors import InputError

if TYPE_CHECKING:
    from lifestream_flows.batch import Run


def run(
    store: StoreArgument,
    files: FilesArgument,
    reading: Annotated[Given, IngestOptions],
    fitting: Annotated[Given, FitOptions],
    computing: Computing,
    json: JsonOption = False,
) -> None:
    """Ingest files, then fit if the store has no model, or else check them.

    This is a Prefect flow. It reports to the server in PREFECT_API_URL, or else to a temporary
    one. The exit status is 3 if a state drifted.
    """
    from pydantic import ValidationError

    from lifestream.compute.config import describe
    from lifestream.pipeline.models.results import StoredModel
    from lifestream.pipeline.records.tables import MODELS
    from lifestream.service.options import ComputeOptions
    from lifestream.service.preflight import preflight
    from lifestream_storage.format.repository import Repository
    from lifestream_storage.reading import expand

    ingest, fit = IngestOptions(**reading), FitOptions(**fitting)
    cluster = describe(computing["scheduler"]).model_dump() if "scheduler" in computing else {}
    try:
        compute = ComputeOptions(**computing | cluster)
    except ValidationError as error:
        first = error.errors()[0]
        own = first.get("ctx", {}).get("error")
        raise InputError(str(own or f"{first['loc'][0]}: {first['msg']}.")) from None
    # These refuse a URL with a secret in it, which must not become a parameter of the flow.
    repository, sources = Repository(store), expand(files)
    preflight(repository, sources, ingest, fit)

    from lifestream_flows.launch import launch

    done = launch(repository.location, sources, ingest, fit, compute, show.progress)
    result = done.result
    if json:
        show.as_json(done.to_dict())
        show.notes([*(note for file in done.ingested.files for note in file.notes), *result.notes])
    else:
        _show_run(done)
    if isinstance(result, StoredModel):
        return
    in_force = repository.read()[MODELS][result.model].options
    if fit not in (FitOptions(), in_force):
        show.notes(
            ["The store has a model, so the fit options went unused. `fit` makes a new one."]
        )
    if result.drifted:
        raise typer.Exit(3)


def _show_run(done: Run) -> None:
    from lifestream.pipeline.models.results import StoredModel

    show_ingested(done.ingested)
    show.notes(note for file in done.ingested.files for note in file.notes)
    show.line("")
    if isinstance(done.result, StoredModel):
        show_model(done.result)
        show.notes(done.result.notes)
    else:
        show_check(done.result)
