"""Hidden states over a store: the steps behind `lifestream hmm`.

One column's rows are read in spans, as a `channel`. The `statistic` keeps their triples, and how
the spans join up into a `timeline`. From it come the `models`, which serve for `tagging`,
`predicting` and `checking`.
"""
