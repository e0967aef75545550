"""Which task reads which rows, so that every core has work and the memory budget holds.

States are gathered into *bundles*, as many at once as a task has room for. A bundle's rows are
cut into *lanes*, which run in parallel and are then merged. Rows that mix the states of several
bundles are read once for each.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np

from lifestream.core.kernel import BLOCK_ROWS, WAITING_ROWS
from lifestream.core.sample import capacity
from lifestream.pipeline.compute import Compute
from lifestream.pipeline.pieces import Need
from lifestream.pipeline.spans import Span, divide
from lifestream_storage.chunks import CHUNK_BYTES
from lifestream_storage.shards import Shard

MIXED_BLOCK_BYTES = 4 * CHUNK_BYTES
"""Rows of many states are read in larger blocks, to spread the cost of sorting them out."""
_LANE_BYTES = 16 * 2**20, 4 * 2**30
"""The least that is worth a task, and the most that a lost worker should cost."""


@dataclass(frozen=True)
class Bundle:
    needs: list[Need]
    lanes: list[list[Span]]


@dataclass(frozen=True)
class WorkPlan:
    bundles: list[Bundle]
    task_memory: int
    tasks_at_once: int
    """In one process."""


def plan_work(
    compute: Compute, needs: Sequence[Need], shards: Mapping[int, Shard], columns: int, width: int
) -> WorkPlan:
    """`width` is that of the moments: the columns, or fewer behind a prefilter."""
    itemsize = max((np.dtype(shards[n].dtype).itemsize for x in needs for n in x.unread), default=4)
    rows = [sum(shards[n].states[need.state] for n in need.unread) for need in needs]
    costs = [_state_memory(n, width, itemsize if width == columns else 8) for n in rows]
    fixed = _working_memory(columns, width)
    share = compute.budget.share(fixed + max(costs))
    slots = compute.slots(fixed + max(costs))

    count = ceil(sum(costs) / (share.each - fixed))
    if count > 1 or not any(rows):  # whole rounds of bundles leave no core idle
        count = ceil(count / share.tasks) * share.tasks
    groups = _pack(costs, share.each - fixed, count)

    least, most = (max(size // (columns * itemsize), 1) for size in _LANE_BYTES)
    per_lane = max(sum(rows) / slots, least)
    bundles = []
    for group in groups:
        own = sum(rows[i] for i in group)
        lanes = max(round(own / per_lane), 1)
        if compute.cluster:
            lanes = max(lanes, ceil(own / most))
        numbers = sorted({n for i in group for n in needs[i].unread})
        spans = divide([shards[n] for n in numbers], lanes) or [[]]
        bundles.append(Bundle([needs[i] for i in group], spans))
    memory = fixed + max(sum(costs[i] for i in group) for group in groups)
    return WorkPlan(bundles, memory, min(share.tasks, sum(len(b.lanes) for b in bundles)))


def _pack(costs: Sequence[int], room: int, count: int) -> list[list[int]]:
    """Consecutive groups of about equal cost, `count` of them if none then exceeds `room`."""
    groups: list[list[int]] = [[]]
    even, used, total = sum(costs) / count, 0, 0
    for i, cost in enumerate(costs):
        if groups[-1] and (used + cost > room or total + cost / 2 > even * len(groups)):
            groups.append([])
            used = 0
        groups[-1].append(i)
        used, total = used + cost, total + cost
    return groups


def _state_memory(rows: int, width: int, itemsize: int) -> int:
    """Running products, the rows that wait for a full block, and candidates for the sample."""
    if not rows:
        return 1
    return 8 * width**2 + min(rows, WAITING_ROWS + 2 * capacity(width)) * width * itemsize


def _working_memory(columns: int, width: int) -> int:
    """A block as read, as picked and as centred; and the matrices of one merge."""
    prefilter = 0 if width == columns else 8 * columns * width + 2 * MIXED_BLOCK_BYTES
    return MIXED_BLOCK_BYTES + CHUNK_BYTES + 16 * BLOCK_ROWS * width + 32 * width**2 + prefilter
