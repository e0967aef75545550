"""Do two streams follow the same law? Perturbation bounds and a block permutation test."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lifestream.core.arrays import Array
from lifestream.heldout.bounds import correlation_time

PERMUTATIONS = 199


@dataclass(frozen=True)
class Perturbation:
    """How a change Δ in the density of pairs moves its singular values and subspaces."""

    norm: float
    """‖Δ‖₂, which by Weyl's theorem bounds `singular_value_shift`."""
    frobenius_norm: float
    singular_value_shift: float
    """The most that any singular value moved."""
    rotation: float
    """√(‖sin Θ_U‖²_F + ‖sin Θ_V‖²_F) between the leading subspaces."""
    gap: float
    """The last kept singular value after the change, less the first dropped one before it."""
    rotation_bound: float | None
    """Wedin's bound on `rotation`, √2 ‖Δ‖_F / gap, or None if the gap is not positive."""

    @classmethod
    def between(cls, before: Array, after: Array, rank: int) -> Perturbation:
        """Compare two square matrices and their leading subspaces of dimension `rank`."""
        rank = min(rank, len(before))
        left, singular, right = np.linalg.svd(before)
        new_left, new_singular, new_right = np.linalg.svd(after)
        frobenius = float(np.linalg.norm(after - before))
        gap = float(new_singular[rank - 1] - np.append(singular, 0)[rank])
        return cls(
            norm=float(np.linalg.norm(after - before, 2)),
            frobenius_norm=frobenius,
            singular_value_shift=float(np.abs(new_singular - singular).max()),
            rotation=math.hypot(
                np.linalg.norm(left[:, rank:].T @ new_left[:, :rank]),
                np.linalg.norm(right[rank:] @ new_right[:rank].T),
            ),
            gap=gap,
            rotation_bound=math.sqrt(2) * frobenius / gap if gap > 0 else None,
        )


@dataclass(frozen=True)
class Comparison:
    """The difference between two streams' densities of consecutive pairs."""

    p_value: float | None
    """None if the blocks are too few for any order of them to be rare."""
    perturbation: Perturbation
    """For information only: Wedin's bound is large even between streams of one law."""
    blocks: tuple[int, int]
    block_rows: int


def compare(
    reference: Array, other: Array, block_rows: int, rank: int, thinning: float = 1.0
) -> Comparison | None:
    """Test whether blocks of two streams could have come from one law.

    Whole blocks change sides, so dependence within a block does no harm. If the reference's blocks
    resemble their neighbours, they are first joined into longer ones that do not.

    Parameters
    ----------
    reference, other
        (blocks, features, features): each block's density of pairs, in the stream's order.
    block_rows, rank
        The pairs in a block, and the dimension of the subspaces that are compared.
    thinning
        The reference's stream had this many blocks for each that was kept.

    Returns
    -------
    Comparison or None
        None if either stream has no block.
    """
    if not len(reference) or not len(other):
        return None
    centred = (reference - reference.mean(axis=0)).reshape(len(reference), -1)
    time = correlation_time(np.linalg.eigh(centred @ centred.T)[1][:, -1])
    if time > 1:
        joined = math.ceil(2 * time * thinning)
        if min(len(reference), len(other)) < joined:
            return None
        reference, other = _joined(reference, joined), _joined(other, joined)
        block_rows *= joined
    densities, sizes = np.concatenate([reference, other]), (len(reference), len(other))
    perturbation = Perturbation.between(
        densities[: sizes[0]].mean(axis=0), densities[sizes[0] :].mean(axis=0), rank
    )
    p_value = None
    if math.comb(sum(sizes), sizes[0]) > PERMUTATIONS:
        contrast = np.repeat([-1 / sizes[0], 1 / sizes[1]], sizes)
        dealt = np.random.default_rng(0).permuted(np.tile(contrast, (PERMUTATIONS, 1)), axis=1)
        norms = np.linalg.norm(np.tensordot(dealt, densities, axes=1), 2, axis=(1, 2))
        # Ties count against drift, and must not be broken by rounding.
        as_large = np.count_nonzero(norms >= perturbation.norm - 1e-12)
        p_value = float(1 + as_large) / (1 + PERMUTATIONS)
    return Comparison(p_value, perturbation, sizes, block_rows)


def _joined(densities: Array, size: int) -> Array:
    groups = np.array_split(densities, len(densities) // size)
    return np.array([group.mean(axis=0) for group in groups])
