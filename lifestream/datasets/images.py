"""Your own images, with a shortcut added whose reliability depends on the state."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from lifestream.core.arrays import Rows
from lifestream.core.errors import DataError
from lifestream.datasets.problem import Labels, Problem, Seed, require_count


def make_coloured_images(
    images: ArrayLike,
    labels: ArrayLike,
    *,
    agreement: Sequence[float] = (0.8, 0.9),
    test_agreement: float = 0.1,
    label_noise: float = 0.25,
    n_test: int | None = None,
    seed: Seed = None,
) -> Problem:
    """Put each image in one of two channels, mostly according to its label.

    The defaults are the rates of Colored MNIST (Arjovsky et al. 2019), which takes every second
    pixel of the 60,000 training images and the label `digit >= 5`.

    Parameters
    ----------
    images : (n, ...) array
        They are flattened, and divided by 255 if they are bytes.
    labels : (n,) array of two distinct values
    agreement : sequence of float
        For each state, the chance that the channel matches the noisy label.
    test_agreement : float
        The same in the test.
    label_noise : float
        The chance that a label is flipped.
    n_test : int, optional
        The last `n_test` images are the test: a sixth, by default. The others are shuffled, then
        shared equally among the states.
    seed : int or Generator, optional

    Returns
    -------
    Problem
        With twice an image's values in each row. The oracle adds the channels.
    """
    rng = np.random.default_rng(seed)
    pixels, classes = _flatten("images", images, labels)
    order, states, y, shortcut = _assign(
        rng, classes, agreement, test_agreement, label_noise, n_test
    )
    channels = np.zeros((len(y), 2, pixels.shape[1]), np.float32)
    channels[np.arange(len(y)), shortcut] = pixels[order]
    X, n = channels.reshape(len(y), -1), len(states)
    return Problem(X[:n], y[:n], states, X[n:], y[n:], _add_channels)


def make_joined_images(
    images: ArrayLike,
    labels: ArrayLike,
    cues: ArrayLike,
    cue_labels: ArrayLike,
    *,
    agreement: Sequence[float] = (0.999, 0.7),
    test_agreement: float = 0.1,
    label_noise: float = 0.1,
    n_test: int | None = None,
    seed: Seed = None,
) -> Problem:
    """Join each image to an easier one, a cue, whose class mostly matches its label.

    In MNIST-CIFAR (Shah et al. 2020) the images are automobiles and trucks, and the cues are the
    digits 0 and 1.

    Parameters
    ----------
    images, labels
        As for `make_coloured_images`.
    cues : (m, ...) array
        The test has cues of its own. Cues are used again only if there are too few.
    cue_labels : (m,) array of two distinct values
        The lower value matches the lower value of `labels`.
    agreement, test_agreement, label_noise, n_test, seed
        As for `make_coloured_images`, with the cue's class in place of the channel.

    Returns
    -------
    Problem
        With the image and then the cue in each row. The oracle keeps the image.
    """
    rng = np.random.default_rng(seed)
    pixels, classes = _flatten("images", images, labels)
    cue_pixels, cue_classes = _flatten("cues", cues, cue_labels)
    order, states, y, shortcut = _assign(
        rng, classes, agreement, test_agreement, label_noise, n_test
    )
    n, chosen = len(states), np.empty(len(y), int)
    for c in (0, 1):
        stock = rng.permutation(np.flatnonzero(cue_classes == c))
        if len(stock) < 2:
            raise DataError("Give at least two cues of each class: one to learn from, one to test.")
        cut = np.clip(len(stock) * n // len(y), 1, len(stock) - 1)
        rows = np.flatnonzero(shortcut == c)
        for part, supply in ((rows[rows < n], stock[:cut]), (rows[rows >= n], stock[cut:])):
            chosen[part] = np.resize(supply, len(part))
    X = np.hstack([pixels[order], cue_pixels[chosen]])
    return Problem(X[:n], y[:n], states, X[n:], y[n:], partial(_first_columns, pixels.shape[1]))


def _flatten(name: str, images: ArrayLike, labels: ArrayLike) -> tuple[Rows, Labels]:
    pixels, given = np.asarray(images), np.asarray(labels)
    if pixels.ndim < 2 or given.shape != (len(pixels),):
        raise DataError(
            f"Give one label for each of the {name}; the shapes are {given.shape} and "
            f"{pixels.shape}."
        )
    values, classes = np.unique(given, return_inverse=True)
    if len(values) != 2:
        raise DataError(
            f"The labels of the {name} must take two values, not {len(values)}. "
            "Group them first, as in `digits >= 5`."
        )
    scale = np.float32(255 if pixels.dtype == np.uint8 else 1)
    return np.divide(pixels.reshape(len(pixels), -1), scale, dtype=np.float32), classes


def _assign(
    rng: np.random.Generator,
    classes: Labels,
    agreement: Sequence[float],
    test_agreement: float,
    label_noise: float,
    n_test: int | None,
) -> tuple[Labels, Labels, Labels, Labels]:
    """Each row's image, state (learning rows only), noisy label and shortcut. The test is last."""
    if np.ndim(agreement) != 1 or not len(agreement):
        raise DataError(f"agreement must hold one chance for each state, not {agreement!r}.")
    for chance in (*agreement, test_agreement, label_noise):
        if not 0 <= chance <= 1:
            raise DataError(f"Agreements and label noise are chances from 0 to 1, not {chance!r}.")
    total = len(classes)
    n_test = total // 6 if n_test is None else n_test
    require_count("n_test", n_test, 0)
    n = total - n_test
    if n < len(agreement):
        raise DataError(
            f"{total} images are too few for a test of {n_test} and {len(agreement)} states."
        )
    # A stored order can hide a shift of its own, as MNIST's does.
    order = np.concatenate([rng.permutation(n), np.arange(n, total)])
    states = np.arange(n) * len(agreement) // n
    y = classes[order] ^ (rng.random(total) < label_noise)
    chances = np.concatenate([np.asarray(agreement)[states], np.full(n_test, test_agreement)])
    return order, states, y, y ^ (rng.random(total) >= chances)


def _add_channels(X: Rows) -> Rows:
    return X.reshape(len(X), 2, -1).sum(axis=1)


def _first_columns(width: int, X: Rows) -> Rows:
    return X[:, :width]
