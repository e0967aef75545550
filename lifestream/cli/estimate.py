"""`lifestream fit --dry-run`."""

from __future__ import annotations

from lifestream.cli import show
from lifestream.compute.budget import show_size
from lifestream.pipeline.models.estimate import Estimate


def show_estimate(estimate: Estimate, json: bool) -> None:
    if json:
        show.as_json(estimate.to_dict())
        return
    rows = [
        ("States", f"{estimate.states:,}"),
        ("Rows without moments", f"{estimate.new_rows:,}, in {estimate.tasks:,} tasks"),
        ("To read, at most", show_size(estimate.read)),
        ("To write", show_size(estimate.written)),
        ("Arithmetic", f"{estimate.operations / 1e9:,.1f} billion operations"),
        ("Memory of one process", show_size(estimate.memory)),
    ]
    show.table(["This fit would take", ""], rows)
