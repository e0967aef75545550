"""Hidden states over a store: the steps behind `lifestream hmm`.

`timeline` reads some columns in spans of rows, and puts the spans in order. `statistic` counts
them, and extends the stored counts with new shards. `fitting` makes a model from the counts, for
`tagging`, `predicting` and `checking`.
"""
