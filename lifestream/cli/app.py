"""The list of commands, and what each kind of failure prints and returns."""

from __future__ import annotations

import io
import sys
from typing import Annotated

import typer

from lifestream.cli import outputs, show
from lifestream.cli.hmm import commands as hmm
from lifestream.cli.learning import evaluate, explain, fit, ingest, summarize
from lifestream.cli.parser import App
from lifestream.cli.start import demo, run
from lifestream.cli.upkeep import clean, forget, models, status, verify
from lifestream.cli.watching import check, dismiss, history, report, serve
from lifestream.core.errors import DataError
from lifestream_storage.errors import DamagedStoreError, InputError, StoreError

app = App(
    name="lifestream",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)

_start = app.command(rich_help_panel="Start here")
_learn = app.command(rich_help_panel="Learn from your states")
_apply = app.command(rich_help_panel="Predict, or remove a batch effect")
_monitor = app.command(rich_help_panel="Watch a stream")
_maintain = app.command(rich_help_panel="Look after a store")

_start(demo.demo)
_start(run.run)

_learn(ingest.ingest)
_learn(summarize.summarize)
_learn(fit.fit)
_learn(evaluate.evaluate)
_learn(explain.explain)

_apply(outputs.predict)
_apply(outputs.align)
_apply(outputs.transform)

_monitor(check.check)
_monitor(dismiss.dismiss)
_monitor(serve.serve)
_monitor(history.history)
_monitor(report.report)

_maintain(status.status)
_maintain(verify.verify)
_maintain(forget.forget)
_maintain(clean.clean)

app.add_typer(hmm.app, rich_help_panel="Watch a stream")
app.add_typer(models.app, rich_help_panel="Look after a store")


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("lifestream"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Predict in a new site, remove a batch effect, and watch a stream.

    A state is what groups your rows: a site, device, batch or day. Each job starts with `ingest`
    and `fit`.

    Exit status: 0 done, 1 failure or damaged store, 2 bad input or usage, 3 drift.
    """


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # as Python does for standard error
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="lifestream")
    except (InputError, DataError) as error:
        show.error(str(error))
        sys.exit(2)
    except DamagedStoreError as error:
        show.error(f"{error} `lifestream verify` lists all damage.")
        sys.exit(1)
    except (StoreError, OSError, MemoryError) as error:
        show.error(str(error) or "Out of memory. Pass a lower --memory.")
        sys.exit(1)
