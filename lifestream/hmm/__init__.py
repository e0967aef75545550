"""Hidden Markov models with emission densities of any shape.

After Kandasamy, Al-Shedivat and Xing, "Learning HMMs with Nonparametric Emissions via Spectral
Decompositions of Continuous Matrices" (2016).

Rows fall into frozen cells: the intervals in `cells` for one channel, and a `quantiser`'s for
several. One pass over the `stream` gives their `counts` and a sample. `fitting` turns these into
the paper's `spectral` model, or has a `search` improve spectral starts by `baum_welch`. Any `model`
filters a stream, from which come forecasts and the `checks` for anomalies and drift.

Matrices hold distributions in their columns: `transition[i, j]` is P(next i | now j), and
`emission[g, j]` is P(cell g | state j).
"""
