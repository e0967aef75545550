"""Hidden states over a store: the steps behind `lifestream hmm`.

One column's rows are read in `spans`. The `statistic` keeps their triples and how the spans join
up in time, and from it come the `models`, which are used for `tagging`, `predicting` and
`checking`.
"""
