"""`lifestream fit --dry-run`."""

from __future__ import annotations

from rich import filesize

from lifestream.cli import show
from lifestream.pipeline.models.estimate import Estimate


def show_estimate(estimate: Estimate, json: bool) -> None:
    if json:
        show.as_json(estimate.to_dict())
        return
    rows = [
        ("States", f"{estimate.states:,}"),
        ("Rows without moments", f"{estimate.new_rows:,}, in {estimate.tasks:,} tasks"),
        ("To read, at most", filesize.decimal(estimate.read)),
        ("To write", filesize.decimal(estimate.written)),
        ("Arithmetic", f"{estimate.operations / 1e9:,.1f} billion operations"),
        ("Memory of one process", filesize.decimal(estimate.memory)),
    ]
    show.table(["This fit would take", ""], rows)
