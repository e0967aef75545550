"""Types of rows that states share, such as cell types, and where they lie in each state.

On a few leading axes, a row of state `s` and type `k` is Gaussian about `m[k] + a[s] + b[s, k]`:
the type's mean, the state's offset, and a shrunk offset for that state and type. Rows are assigned
softly, and each state's shares of the types are drawn towards the pool's, which keeps a batch from
being taken for a type. That is the diversity penalty of Harmony (Korsunsky et al. 2019), here as
unbalanced Sinkhorn steps.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lifestream.adapt.linear import Linear, power, softmax
from lifestream.core.arrays import Array, Rows
from lifestream.core.summarising.small_groups import SMALLEST_GROUP

MOST_AXES, MOST_TYPES = 30, 32
TEMPERATURE = 2
"""Rows are assigned as if types had this many times their variance. Types that the rows do not
hold apart then fall together."""
SMOOTHING = 2
"""A state's map blends the types' offsets this much more softly again, to keep neighbours."""
_RECOGNISED = 0.1
"""Separate types that explain this share of a state's variance vouch for an offset of any size."""
_ROWS_PER_TYPE = 30
_BALANCE = 0.8
"""Sinkhorn's exponent: 0 would leave a state's shares to its rows, and 1 impose the pool's."""
_SHRINKAGE = 0.2
"""`b` is shrunk as if this share of the type's expected rows had been seen with no offset."""
_ROUNDS, _SETTLING = 12, 4
"""`b` is zero in the first rounds, or it would hold on to rows that began in a wrong type."""
_VALLEY = 4.5
"""Components this many standard deviations apart are reported as different types."""
_MARGIN = 0.05
"""The log-likelihood for each row by which types, or larger offsets, must win."""
_TINY = 1e-9


@dataclass(frozen=True, eq=False)
class Placing:
    """Where the types lie in one state, on axes along which each has unit variance."""

    centres: Array
    """(types, axes)"""
    priors: Array
    """(types,): the logarithms of their weights."""
    reach: float = np.inf
    """The squared distance from all centres beyond which a row is of a type that the pool lacks."""

    @property
    def logits(self) -> Linear:
        return Linear(self.centres.T, self.priors - np.sum(self.centres**2, axis=1) / 2)

    def distances(self, U: Array) -> Array:
        """Each row's squared distance from the nearest centre."""
        nearness = 2 * U @ self.centres.T - np.sum(self.centres**2, axis=1)
        return np.maximum(np.einsum("ij,ij->i", U, U) - nearness.max(axis=1), 0)

    def familiarity(self, U: Array) -> Array:
        """A weight for each row, which falls from 1 to 0 around `reach`."""
        return 1 / (1 + np.minimum(self.distances(U) / self.reach, 100) ** 6)


@dataclass(frozen=True, eq=False)
class Types:
    axes: Array
    """(columns, axes)"""
    means: Array
    """(types, axes)"""
    placings: list[Placing]
    starts: Array
    """(states, columns): the offsets from which the fit began."""
    likelihood: float
    """For each row, without `b`, which could make any two types seem one."""


def memberships_of(X: Rows, logits: Linear) -> Array:
    """The softmax of each row's logits. They are laid out by type, which NumPy reduces faster."""
    scores = (logits.matrix.T @ X.T).T
    scores += logits.bias
    return softmax(scores)


def own_share(counts: Array, pooled: Array) -> Array:
    """For (states, types) counts, the share of each cell's own offset that is kept.

    It is `O / (O + 0.2 E + 1)` for `O` rows observed and `E` expected, and none for a small group.
    """
    expected = counts.sum(axis=1, keepdims=True) * pooled / pooled.sum()
    return np.clip(counts - SMALLEST_GROUP, 0, 1) * counts / (counts + _SHRINKAGE * expected + 1)


def two_way(means: Array, weights: Array, starts: Array, pull: Array) -> Array:
    """The (types, columns) `m` that best fits `means[s, k] = m[k] + a[s]`, by least squares.

    Each `a[s]` is also drawn towards `starts[s]` with the weight `pull[s]`, which settles whatever
    the cells leave open, as where states share no type.
    """
    totals = (weights.sum(axis=1) + pull + _TINY)[:, None]
    unexplained = (np.einsum("sk,skd->sd", weights, means) + pull[:, None] * starts) / totals
    system = np.diag(weights.sum(axis=0) + _TINY**2) - weights.T @ (weights / totals)
    return np.linalg.solve(
        system, np.einsum("sk,skd->kd", weights, means) - weights.T @ unexplained
    )


def shared_means(means: Array, counts: Array, starts: Array) -> Array:
    """`two_way` for types, where a cell that has an offset of its own says less about `a`."""
    weights = cell_weights(counts, counts.sum(axis=0))
    return two_way(means, weights, starts, weights.sum(axis=1) / 100)


def cell_weights(counts: Array, pooled: Array) -> Array:
    expected = counts.sum(axis=1, keepdims=True) * pooled / pooled.sum()
    return counts * (_SHRINKAGE * expected + 1) / (counts + _SHRINKAGE * expected + 1)


def learn_types(samples: Sequence[Array], safe: Array, most: int) -> Types | None:
    """The types among these states' rows, or None if one Gaussian describes them as well.

    The fit begins twice: with the states where they are, which suits states that hold other mixes,
    and with them centred, which suits states that lie far apart. If centring shows no shared
    pattern of types, only the (states, columns) offsets that are known to be `safe` are taken off.
    """
    centred = np.vstack([rows - rows.mean(axis=0) for rows in samples])
    if (count := min(most, MOST_TYPES, len(centred) // _ROWS_PER_TYPE)) < 2:
        return None
    weights = column_weights(spread := spreads_within(samples))
    axes = weights[:, None] * (vectors := _leading_axes(centred * weights))
    # The first split is along fixed directions, so that it is a smooth function of the rows.
    directions = vectors.T @ np.random.default_rng(0).normal(size=(len(axes), count))
    rows, means = [X @ axes for X in samples], np.array([X.mean(axis=0) for X in samples])
    means -= np.average(means, 0, [len(X) for X in samples])
    deviations = (np.where(spread > 0, X.std(axis=0) + spread / 100, 1) for X in samples)
    states = zip(samples, deviations, strict=True)
    standard = np.vstack([(X - X.mean(axis=0)) * spread / deviation for X, deviation in states])
    holds = _holds_types(standard @ axes, directions, len(samples))
    all_akin = np.allclose(safe * weights, means * weights, atol=1e-6)
    if all_akin and not holds:
        return None

    def shared(types: Types) -> bool:
        numbers, states = separate_types(samples, types), zip(samples, types.placings, strict=True)
        return all(recognised(X @ types.axes, one, types.means, numbers) for X, one in states)

    plain, moved = (_fit(rows, axes, starts, directions) for starts in (0 * means, means))
    if not all_akin and not shared(moved):
        moved = _fit(rows, axes, safe, directions)
    best = moved if moved.likelihood > plain.likelihood + _MARGIN else plain
    return best if len(best.means) > 1 and (holds or shared(best)) else None


def _leading_axes(centred: Array) -> Array:
    from sklearn.utils.extmath import randomized_svd

    if centred.shape[1] > 8 * MOST_AXES:
        return np.asarray(randomized_svd(centred, MOST_AXES, transpose=False, random_state=0)[2].T)
    return np.linalg.eigh(centred.T @ centred)[1][:, -MOST_AXES:]


def spreads_within(samples: Sequence[Array]) -> Array:
    """Each column's standard deviation within states, or 0 where that is only rounding."""
    spreads = np.vstack([X - X.mean(axis=0) for X in samples]).std(axis=0)
    sizes = np.max([np.abs(X[0]) for X in samples], axis=0)
    return np.where(spreads > 1e-10 * sizes, spreads, 0)


def column_weights(spreads: Array) -> Array:
    """What to multiply columns with these standard deviations by, before distances are taken.

    Columns keep their relative sizes, as principal components must, within a factor of four of the
    typical one. Where many differ by more, that is taken for their units, and they are evened out.
    """
    if not (varies := spreads > 0).any():
        return np.zeros(len(spreads))
    sizes, most = np.log(spreads[varies] / np.median(spreads[varies])), np.log(4)
    sizes *= (most / max(np.quantile(np.abs(sizes), 0.8), most)) ** 2
    weights = np.zeros(len(spreads))
    weights[varies] = np.exp(np.clip(sizes, -most, most)) / spreads[varies]
    return weights


def _soft_k_means(U: Array, directions: Array) -> Array:
    U = U - U.mean(axis=0)
    scores, squares = U @ directions, np.sum(U**2)
    memberships = softmax(3 * scores / (scores.std(axis=0) + _TINY))
    for _ in range(4):
        counts = memberships.sum(axis=0) + _TINY
        means = memberships.T @ U / counts[:, None]
        lengths = np.sum(means**2, axis=1)
        variance = (squares - counts @ lengths) / U.size + _TINY
        memberships = memberships_of(U, Linear(means.T, -lengths / 2).scaled(1 / variance))
    return memberships


def _holds_types(U: Array, directions: Array, states: int) -> bool:
    """Whether a mixture with one covariance beats a single Gaussian, by Schwarz's criterion.

    It also pays for the noise in each state's `b`, so small states need clearer types.
    """
    noise = states * U.shape[1] / 2 / len(U)
    n, d = (U := U[:: -(-len(U) // 3000)]).shape
    total = U.T @ U / n + (1e-6 * U.var() + _TINY) * np.eye(d)
    volume = np.linalg.slogdet(total)[1]
    for count in {min(count, directions.shape[1]) for count in (2, 4, 8)}:
        memberships = _soft_k_means(U, directions[:, :count])
        for _ in range(8):
            shares = memberships.mean(axis=0) + _TINY
            means = memberships.T @ U / len(U) / shares[:, None]
            within = total - means.T * shares @ means
            slopes = np.linalg.solve(within, means.T)
            bias = np.log(shares) - np.sum(means.T * slopes, axis=0) / 2
            memberships = memberships_of(U, Linear(slopes, bias))
        gain = (volume - np.linalg.slogdet(within)[1]) / 2 - _information(memberships, shares) / n
        if gain > _MARGIN + (count - 1) * (noise + (d + 1) * np.log(n) / 2 / n):
            return True
    return False


def _information(memberships: Array, shares: Array) -> float:
    """What it costs to say each row's type, summed: the divergence of its memberships."""
    return float(np.sum(memberships * np.log((memberships + _TINY) / (shares + _TINY))))


def _fit(rows: Sequence[Array], axes: Array, starts: Array, directions: Array) -> Types:
    """Alternate between assigning the rows, which are on the `axes`, and fitting the offsets."""
    pooled = np.vstack([U - start for U, start in zip(rows, starts @ axes, strict=True)])
    edges = np.cumsum([len(U) for U in rows])[:-1]
    memberships = np.split(_soft_k_means(pooled, directions), edges)
    middles = np.array([U.mean(axis=0) for U in rows])
    rows = [U - middle for U, middle in zip(rows, middles, strict=True)]
    squares = sum(np.sum(U**2) for U in rows)
    merging = np.eye(directions.shape[1])
    for round_ in range(_ROUNDS):
        counts = np.array([R.sum(axis=0) for R in memberships]) @ merging + _TINY
        sums = np.array([merging.T @ (R.T @ U) for R, U in zip(memberships, rows, strict=True)])
        cells, totals = sums / counts[..., None], counts.sum(axis=0)
        means = shared_means(cells + middles[:, None], counts, starts @ axes)
        offsets, own = offsets_of(cells - means, counts, totals)
        own *= round_ >= _SETTLING
        centres = means + offsets[:, None] + own
        spread = np.sqrt(TEMPERATURE * _variance(squares, cells, counts, centres, pooled.size))
        placings, memberships = [], []
        for U, where, middle in zip(rows, centres / spread, middles / spread, strict=True):
            priors, R = _balanced(U / spread, where, totals / totals.sum())
            placings.append(Placing(where + middle, priors))
            memberships.append(R)
        merging = _merging(means / spread, totals)
    variance = _variance(squares, cells, counts, centres - own, pooled.size)
    cost = sum(_information(R, totals / totals.sum()) for R in memberships) / len(pooled)
    likelihood = -pooled.shape[1] * np.log(variance) / 2 / TEMPERATURE - cost
    return Types(axes / spread, means / spread, placings, starts, likelihood)


def _variance(squares: float, cells: Array, counts: Array, centres: Array, size: int) -> float:
    """The mean squared distance from their centres of rows with these sums, along one axis."""
    explained = np.einsum("sk,skd->", counts, centres * (2 * cells - centres))
    return float(max(squares - explained, 1e-6 * squares) / size + _TINY)


def offsets_of(gaps: Array, counts: Array, pooled: Array) -> tuple[Array, Array]:
    """`a` and `b`, from how far each (state, type) cell's mean lies from its type's."""
    weights = cell_weights(counts, pooled)
    offsets = np.einsum("sk,skd->sd", weights, gaps) / (weights.sum(axis=1)[:, None] + _TINY)
    return offsets, own_share(counts, pooled)[..., None] * (gaps - offsets[:, None])


def _merging(means: Array, counts: Array) -> Array:
    """(types, fewer types) flags, which join those that fell together or have hardly any rows."""
    distances = np.linalg.norm(means[:, None] - means, axis=2)
    kept: list[int] = []
    for k in np.argsort(-counts):
        if not kept or (counts[k] >= 2 * SMALLEST_GROUP and distances[k, kept].min() > 0.5):
            kept.append(k)
    return np.eye(len(kept))[distances[:, kept].argmin(axis=1)]


def separate_types(samples: Sequence[Array], types: Types) -> Rows:
    """A number for each component, commonest first. Those with no valley between them share one."""
    from scipy.sparse.csgraph import connected_components

    rows = [X @ types.axes for X in samples]
    nearest = [
        placing.logits(U).argmax(axis=1) for U, placing in zip(rows, types.placings, strict=True)
    ]
    residuals = np.vstack(
        [U - one.centres[k] for U, one, k in zip(rows, types.placings, nearest, strict=True)]
    )
    flags = np.eye(len(types.means))[np.concatenate(nearest)]
    counts, along = flags.sum(axis=0), residuals @ types.means.T
    # The scatter of each component's rows along the line to each other one, times its length².
    scatter = flags.T @ (np.sum(along * flags, axis=1, keepdims=True) - along) ** 2
    spreads = np.sqrt((scatter + scatter.T) / (np.add.outer(counts, counts) + _TINY))
    squares = np.sum((types.means[:, None] - types.means) ** 2, axis=2)
    numbers = connected_components(squares <= _VALLEY * spreads)[1]
    return np.argsort(np.argsort(-np.bincount(numbers, counts), stable=True))[numbers]


def _balanced(
    U: Array, centres: Array, shares: Array, weights: Array | None = None
) -> tuple[Array, Array]:
    """Log-weights that draw one state's mix towards these shares, and its rows' memberships."""
    weights = np.ones(len(U)) if weights is None else weights
    memberships = memberships_of(U, Placing(centres, np.log(shares)).logits)
    # Adding the expected rows to both counts bounds the pull into a type that the state lacks.
    factors, expected = np.ones(len(shares)), shares * weights.sum()
    for _ in range(4):
        observed = factors * (weights / (memberships @ factors) @ memberships)
        factors = (factors * (2 * expected + 1) / (observed + expected + 1)) ** _BALANCE
    memberships *= factors
    memberships *= (1 / (memberships @ np.ones(len(shares))))[:, None]
    return np.log(shares * factors), memberships


def place_types(U: Array, means: Array, counts: Array) -> Placing:
    """Where frozen types lie in a later state, from the better of the same two starts."""
    shares, typical = counts / counts.sum(), U.shape[1] / TEMPERATURE
    results = []
    for offset in np.zeros(U.shape[1]), U.mean(axis=0) - shares @ means:
        placing = Placing(means + offset, np.log(shares))
        for round_ in range(_ROUNDS):
            reach = 4 * max(typical, float(np.quantile(placing.distances(U), 0.25)))
            weights = Placing(placing.centres, placing.priors, reach).familiarity(U)
            priors, memberships = _balanced(U, placing.centres, shares, weights)
            observed = (weights @ memberships + _TINY)[None]
            gaps = memberships.T @ (U * weights[:, None]) / observed.T - means
            (offset,), (own,) = offsets_of(gaps[None], observed, counts)
            placing = Placing(means + offset + own * (round_ >= _SETTLING), priors, reach)
        score = _likelihood(U, Placing(means + offset, np.log(shares)), 4 * typical)
        results.append((score, placing))
    return results[int(results[1][0] > results[0][0] + _MARGIN)][1]


def recognised(U: Array, placing: Placing, means: Array, types: Rows) -> bool:
    """Whether a state's rows differ among themselves as the pool's separate types do."""
    nearest, weights = placing.logits(U).argmax(axis=1), placing.familiarity(U)
    flags = np.eye(types.max() + 1)[types[nearest]]
    weighted = flags.T * weights
    expected = flags @ (weighted @ means[nearest] / (weighted.sum(axis=1)[:, None] + _TINY))
    misfit, variance = (
        weights @ np.sum((V - weights @ V / weights.sum()) ** 2, axis=1) for V in (U - expected, U)
    )
    return bool(misfit < (1 - _RECOGNISED) * variance)


def place_classes(U: Array, means: Array, counts: Array) -> Placing:
    """Where the classes lie in a state without labels. It has the usual mix, if that fits."""
    shares, results = counts / counts.sum(), []
    usual = Placing(means + U.mean(axis=0) - shares @ means, np.log(shares))
    for placing in (unmoved := Placing(means, np.log(shares))), usual:
        for _ in range(2 * _ROUNDS):
            observed = memberships_of(U, placing.logits).mean(axis=0)
            offset = U.mean(axis=0) - observed @ means
            placing = Placing(means + offset, np.log((2 * observed + shares) / 3))
        results.append((_likelihood(U, placing, np.inf), placing))
    likelihood, best = results[int(results[1][0] > results[0][0] + _MARGIN)]
    if likelihood > _likelihood(U, Placing(U.mean(axis=0)[None], np.zeros(1)), np.inf) + _MARGIN:
        return best
    # Rows of a single class fit any class equally well, so they are read where they lie.
    return usual if _likelihood(U, usual, np.inf) + _MARGIN > likelihood else unmoved


def _likelihood(U: Array, placing: Placing, reach: float) -> float:
    """The mean log-likelihood, in which no row counts as farther than `reach`."""
    logits = placing.logits(U)
    top = logits.max(axis=1)
    each = top + np.log(np.exp(logits - top[:, None]).sum(axis=1)) - np.sum(U**2, axis=1) / 2
    return float(np.logaddexp(each, -reach / 2).mean())


def class_axes(residuals: Array, means: Array, counts: Array) -> Array:
    """Fisher's discriminant axes, along which classes with these residuals have unit variance."""
    (n, width), spread = residuals.shape, residuals.std(axis=0)
    inverse = (spread > 0) / np.where(spread > 0, spread, 1)
    scaled, ridge = residuals * inverse, width / (n + width)
    covariance = (1 - ridge) * scaled.T @ scaled / n + ridge * np.eye(width)
    whitening = inverse[:, None] * power(covariance, -0.5)
    apart = np.sqrt(counts)[:, None] * (means - counts @ means / counts.sum()) @ whitening
    directions = np.linalg.svd(apart, full_matrices=False)[2]
    return whitening @ directions[: min(max(len(means) - 1, 1), MOST_AXES)].T
