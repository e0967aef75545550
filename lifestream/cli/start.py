"""The commands to start with: `demo` and `run`, which are Prefect flows."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lifestream.cli import show
from lifestream.cli.declared import Given
from lifestream.cli.learning import show_ingested, show_model
from lifestream.cli.options import Computing, FilesArgument, JsonOption, StoreArgument
from lifestream.cli.watching import show_check
from lifestream.pipeline.options import FitOptions, IngestOptions
from lifestream_storage.backends.urls import is_url
from lifestream_storage.errors import InputError

if TYPE_CHECKING:
    from lifestream_flows.batch import Run


_TITLE = "bold cyan"


def demo(
    folder: Annotated[
        str, typer.Argument(metavar="[DIR]", help="Where its files and its store go.")
    ] = "lifestream-demo",
    json: JsonOption = False,
) -> None:
    """See the three jobs on handwritten digits. It needs no network, and can be run again."""
    if is_url(folder):
        raise InputError("The demo writes to a local folder, not to a URL.")

    from lifestream import Store
    from lifestream.demo import scanners
    from lifestream.pipeline.checks.step import StoreCheck
    from lifestream.service.options import ComputeOptions
    from lifestream_flows.launch import any_server, launch

    table, root = scanners.scan(), Path(folder).expanduser()
    workspace = scanners.lay_out(root, table, scanners.scan_under_lamps())
    store, lamps, files = Store(workspace.store), Store(workspace.lamps_store), workspace.files

    def say(text: str, style: str = "") -> None:
        if not json:
            show.line(text, style)

    def run(into: Path, names: Sequence[str], roles: IngestOptions) -> Run:
        sources = [str(files[name]) for name in names]
        fit, compute = FitOptions(), ComputeOptions()
        return launch(str(into.absolute()), sources, roles, fit, compute, show.progress)

    with any_server(show.progress):
        say("1. Predict in a new site", _TITLE)
        say("Four scanners stamp the margin with a code for the digit, each at its own strength.")
        say("A fifth, which no model has seen, prints the stamp inverted.\n")
        roles = IngestOptions(
            state_column=scanners.STATE, target=scanners.TARGET, target_type="class"
        )
        fitted = run(workspace.store, scanners.LEARNING, roles)
        store.predict(files[scanners.UNSEEN], to=(out := workspace.outputs / "predicted.parquet"))
        plain, own = scanners.plain_accuracy(table), scanners.predicted_accuracy(out)
        say(store.model().summary[0])
        say(
            f"Accuracy on the fifth scanner: {own:.1%}. Logistic regression has {plain:.1%}.",
            "bold",
        )

        say("\n2. Remove a batch effect", _TITLE)
        say("The digits are scanned again under four uneven lamps. Their labels are not used.\n")
        unlabelled = IngestOptions(state_column=scanners.LAMP, exclude=[scanners.TARGET])
        run(workspace.lamps_store, [scanners.LAMPS], unlabelled)
        raw, out = files[scanners.LAMPS], workspace.outputs / "aligned.parquet"
        say(lamps.align(raw, to=out).summary)
        before, after = scanners.guessed(raw), scanners.guessed(out)
        for name, remark in (scanners.LAMP, " Chance is 25%."), (scanners.TARGET, ""):
            change = f"{before[name]:.1%} of the time before, and {after[name]:.1%} after"
            say(f"Neighbours give away the {name} {change}.{remark}", "bold")

        say("\n3. Watch a stream", _TITLE)
        say("The fifth scanner's rows arrive, and those of a sixth with two stuck pixels.\n")
        checked = run(workspace.store, [scanners.UNSEEN, scanners.FAULTY], roles)
        if not json and isinstance(checked.result, StoreCheck):
            show_check(checked.result)
    page = store.report(root / scanners.REPORT).path
    lamps_page = lamps.report(root / scanners.LAMPS_REPORT).path

    if json:
        runs = {"fit": fitted.to_dict(), "check": checked.to_dict()}
        paths = {"store": str(workspace.store.absolute()), "report": str(Path(page).absolute())}
        accuracy = {"without_life": plain, "with_life": own}
        guessed = {"before": before, "after": after}
        show.as_json({**paths, "accuracy": accuracy, "guessed": guessed, **runs})
    else:
        status = f"lifestream status {shlex.quote(str(workspace.store))}"
        show.steps(
            {"Open the report": page, "See the lamps aligned": lamps_page, "Look around": status}
        )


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
