"""Hidden states over a store: the steps behind `lifestream hmm`.

`channel` reads one column in spans of rows, and `timeline` puts the spans in order. `statistic`
counts their consecutive triples, and `updating` extends the stored counts with new shards.
`fitting` makes a model from the counts, for `tagging`, `predicting` and `checking`.
"""
