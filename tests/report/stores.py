"""Small stores to report on, and a way to read a report back."""

import json
import re
from html import unescape

import numpy as np
import pandas as pd

ODD_STATES = ["</script><!--", "<b>x</b> &amp;", "=1+1", "$x$", "2024-01-05", "007", "1e3", "%{x}"]
ODD_COLUMNS = ["<script>a()</script>", '<a href="#">y</a>', "$y^2$", "2024-02", "1.50", "{{ 7*7 }}"]
ODD_DRIFT = "<img src=x>"


def sites(names, rows=150, columns=None, seed=0):
    """The first two columns move with the site. `y` shows in all."""
    rng, site = np.random.default_rng(seed), np.repeat(range(len(names)), rows)
    columns = columns or [f"c{i}" for i in range(5)]
    y = rng.integers(0, 2, len(site))
    X = rng.normal(size=(len(y), len(columns))) + y[:, None]
    X[:, :2] += 3 * rng.normal(size=(len(names), 2))[site]
    return pd.DataFrame(X, columns=columns).assign(site=np.array(names)[site], y=y)


def regimes(rows=3000):
    rng = np.random.default_rng(0)
    return rng.normal(size=rows) + 6 * (np.arange(rows) // 50 % 2)


def figures(path):
    found = re.search(r'id="figures">(.*?)</script>', path.read_text(), re.S)
    return json.loads(found[1]) if found else {}


def words(path):
    """The page's own text."""
    body = path.read_text().partition("<body>")[2].partition("<script")[0]
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", body)).split())
