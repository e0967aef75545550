"""Hidden states of several channels at once.

Rows are whitened and reduced to the `directions` that persist in time, where a vector `quantiser`
gives them cells. From there on the fit is that of `lifestream.hmm.regimes`.
"""
