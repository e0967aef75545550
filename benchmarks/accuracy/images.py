"""Accuracy on Colored MNIST, MNIST-CIFAR and their variations.

Each classifier is tested three times on the same images: with the shortcut reversed (the published
protocol), at chance, and aligned as in learning. The reversed test alone rewards a classifier for
betting against the shortcut, so the worst of the three is what counts.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

from benchmarks.accuracy.methods import Map, fit_baselines, logistic
from benchmarks.accuracy.reporting import Table, parser_for, require_files, running, seeds_of
from lifestream import LIFE
from lifestream.core.arrays import Rows
from lifestream.datasets import Problem, make_coloured_images, make_joined_images
from lifestream.life import denoising

Maker = Callable[..., Problem]
TESTS = {"reversed": 0.1, "chance": 0.5, "aligned": 0.9}
"""How often the shortcut agrees with the label."""


def read_tasks(folder: Path) -> tuple[dict[str, Maker], dict[str, Maker]]:
    """The two published tasks, and variations on them."""
    with np.load(folder / "mnist.npz") as mnist:
        full, digit = mnist["x_train"], mnist["y_train"]
        spare, spare_digit = mnist["x_test"][:, ::2, ::2], mnist["y_test"]
    with np.load(folder / "cifar_automobile_truck.npz") as cifar:
        vehicles, vehicle = (
            np.concatenate([cifar[f"{a}_train"], cifar[f"{a}_test"]]) for a in "xy"
        )
    half, small = full[:, ::2, ::2], vehicles[:, ::2, ::2]

    def coloured(images: Rows, labels: Rows, **rates: object) -> Maker:
        return partial(make_coloured_images, images, labels, **rates)

    def joined(images: Rows, digits: Rows, pair: tuple[int, int], **rates: object) -> Maker:
        cues = np.isin(digit, pair)
        return partial(make_joined_images, images, vehicle, digits[cues], digit[cues], **rates)

    loops, high = np.isin(digit, (0, 6, 8, 9)), digit >= 5
    published = {
        "Colored MNIST": coloured(half, high),
        "MNIST-CIFAR": joined(vehicles, full, (0, 1)),
    }
    return published, {
        "Coloured: tested on MNIST's own test images": coloured(
            np.concatenate([half[:50_000], spare]), np.append(high[:50_000], spare_digit >= 5)
        ),
        "Coloured: rates 0.75, 0.95": coloured(half, high, agreement=(0.75, 0.95)),
        "Coloured: rates 0.55, 0.95, noise 0.05": coloured(
            half, high, agreement=(0.55, 0.95), label_noise=0.05
        ),
        "Coloured: rates 0.88, 0.9": coloured(half, high, agreement=(0.88, 0.9)),
        "Coloured: five states, 0.7 to 0.9": coloured(
            half, high, agreement=np.linspace(0.7, 0.9, 5)
        ),
        "Coloured: digits 0, 6, 8, 9 against the rest": coloured(half, loops),
        "Coloured: 3,000 rows": coloured(half[:9000], high[:9000], n_test=6000),
        "Coloured: CIFAR's green plane": coloured(small[..., 1], vehicle, label_noise=0.15),
        "Joined: digits 2, 7, rates 0.99, 0.8": joined(small, half, (2, 7), agreement=(0.99, 0.8)),
        "Joined: digits 5, 6, rates 0.9, 0.7": joined(small, half, (5, 6), agreement=(0.9, 0.7)),
    }


def score(make: Maker, seed: int, rank: int, baselines: bool) -> tuple[dict[str, list[float]], int]:
    """Each method's accuracy in each test, in percent; and the k that LIFE chose."""
    p = make(seed=seed)

    default = LIFE().fit(p.X, p.y, states=p.states)
    stable = PCA(rank, random_state=seed).fit(p.oracle(p.X))
    on_pixels = {
        "Oracle": logistic(p.oracle(p.X), p.y, stable.transform),
        "LIFE": logistic(p.X, p.y, default.transform),
    }
    # Every other method gets the same leading principal components.
    axes = PCA(rank, random_state=seed).fit(p.X).components_.T.astype(np.float32)
    on_axes = _on_axes(make, seed, p, axes, baselines)

    found: dict[str, list[float]] = {name: [] for name in on_pixels | on_axes}
    for agreement in TESTS.values():
        test = make(seed=seed, test_agreement=agreement)
        X, Z = test.X_test, test.X_test @ axes
        guesses = {
            n: predict(p.oracle(X) if n == "Oracle" else X) for n, predict in on_pixels.items()
        }
        guesses |= {name: predict(Z) for name, predict in on_axes.items()}
        for name, guess in guesses.items():
            found[name].append(100 * np.mean(guess == test.y_test))
    return found, default.n_components_


def _on_axes(make: Maker, seed: int, p: Problem, axes: Rows, baselines: bool) -> dict[str, Map]:
    Z, rank = p.X @ axes, axes.shape[1]

    def after(*arguments: Any, **settings: Any) -> Map:
        life = LIFE(*arguments, rank=rank, **settings).fit(Z, p.y, states=p.states)
        return logistic(Z, p.y, life.transform)

    if not baselines:
        return {f'"independent", rank {rank}': after("independent")}
    found = {f"LIFE, rank {rank}": after()}
    with patch.object(denoising, "_corrections", lambda raw, *_: 0 * raw):
        found["The same, not corrected"] = after(rank - 1)
    found["The same, not denoised"] = after(rank - 1, shrinkage=0)
    fair = make(seed=seed, agreement=(0.5, 0.5))
    found["Oracle within those axes"] = logistic(fair.X @ axes, fair.y)
    found["Literal algorithm"] = after(rank - 1, method="paper")
    return found | fit_baselines(Z, p.y, p.states, rank - 1)


def main(arguments: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--data", type=Path, help="the folder that holds images/")
    parser.add_argument("--variations", action="store_true", help="other images and rates")
    options = parser.parse_args(arguments)
    if options.quick:
        digits = load_digits()
        tasks = {"Digits": partial(make_coloured_images, digits.data / 16, digits.target >= 5)}
    elif options.data is None:
        parser.error("give --data, or --quick")
    else:
        require_files(options.data, "images/mnist.npz", "images/cifar_automobile_truck.npz")
        tasks = read_tasks(options.data / "images")[options.variations]

    with running("concept_erasure"):
        for task, make in tasks.items():
            table = Table(f"{task}, accuracy, %")
            for seed in seeds_of(options):
                found, k = score(make, seed, 24 if options.quick else 128, not options.variations)
                for name, accuracies in found.items():
                    for test, accuracy in zip(TESTS, accuracies, strict=True):
                        table.add(name, test, accuracy)
                table.add("LIFE", "k", k)
            for name, row in table.rows.items():
                table.add(name, "worst", min(np.mean(row[test]) for test in TESTS))
            print(table, flush=True)


if __name__ == "__main__":
    main()
