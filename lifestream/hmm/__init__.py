"""Hidden Markov models of one scalar channel, with emission densities of any shape.

After Kandasamy, Al-Shedivat and Xing, "Learning HMMs with Nonparametric Emissions via Spectral
Decompositions of Continuous Matrices" (2016).

Values fall into frozen `cells`; one pass counts `triples` of cells; `fitting` turns the counts into
a `spectral` or an `explicit` model; a model filters `chunks` of a stream, from which come
`predictive` densities and the `watch` for anomalies and `drift`.

Matrices hold distributions in their columns: `transition[i, j]` is P(next i | now j), and
`emission[g, j]` is P(cell g | state j).
"""
