"""Data with a known answer, and the method written out plainly as an oracle."""

import numpy as np
import pandas as pd
from scipy.linalg import fractional_matrix_power, subspace_angles


def random_covariance(rng, size):
    rotation = np.linalg.qr(rng.normal(size=(size, size)))[0]
    return rotation * rng.uniform(0.3, 3, size) @ rotation.T


def with_moments(rng, rows, mean, covariance):
    """Rows whose own mean and covariance are exactly these."""
    noise = rng.normal(size=(rows, len(mean)))
    white = np.linalg.qr(noise - noise.mean(axis=0))[0] * np.sqrt(rows)
    return mean + white @ np.linalg.cholesky(covariance).T


def mixed_rows(seed, states=4, rows=300, features=6, stable=3):
    """Rows, states and the weights of the stable features. The states are interleaved."""
    rng = np.random.default_rng(seed)
    tags = rng.integers(states, size=states * rows)
    latent = rng.normal(size=(len(tags), features))
    for state in range(states):
        root = np.linalg.cholesky(random_covariance(rng, features - stable))
        own = latent[tags == state, stable:] @ root.T
        latent[tags == state, stable:] = own + 2 * rng.normal(size=features - stable)
    mixing = random_covariance(rng, features) @ np.linalg.qr(rng.normal(size=(features,) * 2))[0]
    names = np.array([f"s{state}" for state in range(states)])
    return latent @ mixing, names[tags], np.linalg.inv(mixing)[:, :stable]


def frame(X, states=None, **columns):
    table = pd.DataFrame(X, columns=[f"f{i}" for i in range(X.shape[1])])
    return table.assign(**({} if states is None else {"site": states}), **columns)


def degrees(first, second):
    """The largest angle between the spans of two sets of columns."""
    return np.degrees(subspace_angles(first, second).max())


def plain_spectrum(X, states, priors=None):
    """The eigenvalues of D, unconditional and without shrinkage."""
    X = np.asarray(X, float)
    groups = [X[states == name] for name in np.unique(states)]
    p = np.array([len(g) for g in groups] if priors is None else priors, float)
    p /= p.sum()
    means = np.array([g.mean(axis=0) for g in groups])
    shifts = means - p @ means
    covariances = [np.cov(g.T, bias=True) for g in groups]
    pool = sum(w * (H + np.outer(g, g)) for w, H, g in zip(p, covariances, shifts, strict=True))
    T, D = fractional_matrix_power(pool, -0.5).real, 0
    for w, H, g in zip(p, covariances, shifts, strict=True):
        root = fractional_matrix_power(T @ H @ T, -0.5).real
        D = D + w * root @ (np.eye(len(g)) + np.outer(T @ g, T @ g)) @ root
    return np.linalg.eigvalsh(D)
