"""Hidden Markov models with emission densities of any shape.

After Kandasamy, Al-Shedivat and Xing, "Learning HMMs with Nonparametric Emissions via Spectral
Decompositions of Continuous Matrices" (2016).

One channel's values fall into frozen `cells`; one pass counts `triples` of cells; `fitting` turns
the counts into a `spectral` or an `explicit` model. Rows of several `channels` get their cells from
a quantiser, and are fitted as lasting `regimes`. Any model filters `chunks` of a stream, from which
come `predictive` densities and the `checks` for anomalies and drift.

Matrices hold distributions in their columns: `transition[i, j]` is P(next i | now j), and
`emission[g, j]` is P(cell g | state j).
"""
