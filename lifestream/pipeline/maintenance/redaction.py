"""Taking the figures on single columns out of the findings on forgotten rows.

A finding says how far each column's mean moved. For a window of one row, that is the row.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from lifestream.monitor import StateCheck
from lifestream.pipeline.checks.history import Finding, load_findings, save_findings
from lifestream.pipeline.records.tables import CHECKS
from lifestream_storage.errors import DamagedStoreError
from lifestream_storage.format.catalogue import Change, Removal
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SHARDS

_KEPT = "verdict", "rows", "conditional", "mean", "covariance", "overall_divergence", "perturbation"


def redacted(repository: Repository, removal: Removal, state: str | None) -> Change:
    """Write the checks of these rows again, and return the change that commits them.

    `state` is the one that is forgotten, or None for whole shards. A finding may name a shard by
    the states that it had before it was retagged.
    """
    catalogue, change = removal.catalogue, {}
    retagged = {number for number in removal.shrunk if catalogue[SHARDS][number].is_tagged}

    def is_about_them(finding: Finding) -> bool:
        if state is None:
            return any(number in removal.shrunk for number in finding.shards)
        return finding.state == state or not retagged.isdisjoint(finding.shards)

    for number, record in catalogue[CHECKS].items():
        with suppress(DamagedStoreError):  # `verify --repair` deletes a damaged one
            check = load_findings(repository, catalogue, number)
            if any(map(is_about_them, check.findings)):
                left = tuple(_bare(f) if is_about_them(f) else f for f in check.findings)
                path = save_findings(repository, replace(check, findings=left))
                change[number] = replace(record, folders={"findings": path})
    return CHECKS.put_all(change)


def _bare(finding: Finding) -> Finding:
    kept = {name: getattr(finding.result, name) for name in _KEPT}
    explanation = "Some or all of these rows have since been forgotten."
    return replace(finding, result=StateCheck(explanation=explanation, **kept))
