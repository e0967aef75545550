"""Which task reads which rows, so that every core has work and the memory budget holds.

States are gathered into groups, as many at once as a task has room for. A group's rows are
cut into partitions, which run in parallel and are then merged. Rows that mix the states of several
groups are read once for each, unless the shard stores them grouped by state.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil

import numpy as np

from lifestream.compute.runner import Compute
from lifestream.pipeline.moments.cache import SummaryRequest
from lifestream.pipeline.moments.spans import Span, divide
from lifestream.pipeline.moments.streams import kernel_memory, probe_memory, state_memory
from lifestream_storage.format.chunks import CHUNK_BYTES
from lifestream_storage.format.identity import name_order
from lifestream_storage.format.shards import Shard

MIXED_BLOCK_BYTES = 4 * CHUNK_BYTES
"""Rows of many states are read in larger blocks, to spread the cost of sorting them out."""
_PARTITION_BYTES = 16 * 2**20, 4 * 2**30
"""The fewest bytes of rows that are worth a task, and the most that a lost worker should cost."""


@dataclass(frozen=True)
class StateGroup:
    requests: list[SummaryRequest]
    partitions: list[list[Span]]


@dataclass(frozen=True)
class WorkPlan:
    state_groups: list[StateGroup]
    task_memory: int
    tasks_at_once: int
    """How many tasks one process runs at a time."""

    @property
    def partitions(self) -> list[list[Span]]:
        return [partition for group in self.state_groups for partition in group.partitions]


def plan_work(
    compute: Compute,
    requests: Sequence[SummaryRequest],
    shards: Mapping[int, Shard],
    columns: int,
    width: int,
) -> WorkPlan:
    """Divide the requests' unread rows among tasks. `width` is `columns`, or the prefilter's."""
    # Grouped rows lie in this order, so that a task's share of them is in one stretch.
    requests = sorted(requests, key=lambda request: name_order(request.state))
    unread = [shards[n] for request in requests for n in request.unread]
    itemsize = max((np.dtype(shard.dtype).itemsize for shard in unread), default=4)
    rows = [sum(shards[n].states[request.state] for n in request.unread) for request in requests]
    if width == columns:
        wide = width + max((shard.indicators for shard in unread), default=0)
        each, fixed = partial(state_memory, wide, itemsize), _working_memory(wide)
    else:
        each = partial(state_memory, width, 8)
        fixed = _working_memory(width) + 8 * columns * width + 2 * MIXED_BLOCK_BYTES
    # A request with no rows to read holds nothing, but still needs a place in a group.
    costs = [each(n) + probe_memory(columns, itemsize, n) if n else 1 for n in rows]
    share = compute.budget.share(fixed + max(costs))
    slots = compute.slots(fixed + max(costs))

    count = ceil(sum(costs) / (share.each - fixed))
    if count > 1 or not any(rows):  # whole rounds of groups leave no core idle
        count = ceil(count / share.tasks) * share.tasks
    groups = _pack(costs, share.each - fixed, count)

    least, most = (max(size // (columns * itemsize), 1) for size in _PARTITION_BYTES)
    per_partition = max(sum(rows) / slots, least)
    state_groups = []
    for group in groups:
        unread_rows = sum(rows[i] for i in group)
        partitions = max(round(unread_rows / per_partition), 1)
        if compute.cluster:
            partitions = max(partitions, ceil(unread_rows / most))
        numbers = sorted({n for i in group for n in requests[i].unread})
        spans = divide([shards[n] for n in numbers], partitions) or [[]]
        state_groups.append(StateGroup([requests[i] for i in group], spans))
    memory = fixed + max(sum(costs[i] for i in group) for group in groups)
    return WorkPlan(
        state_groups, memory, min(share.tasks, sum(len(b.partitions) for b in state_groups))
    )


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


def _working_memory(width: int) -> int:
    return MIXED_BLOCK_BYTES + CHUNK_BYTES + kernel_memory(width)
