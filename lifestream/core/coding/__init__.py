"""Gaps and categories: from rows that have them, to the plain moments that the mathematics takes.

The kernel widens each block by `indicators`, so that its moments stay exact and mergeable. A fit
learns an `encoding`, which is a linear map from those moments to the filled, encoded ones. Where
states are compared, `completion` also restores the variance that filling took away.
"""
