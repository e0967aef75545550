"""Extreme values, such as a −999, which would outweigh all the other values of their column.

The kernel sums every row as it is, and keeps a `probe` of each state. The probes give each column
its `bounds`. `core.screening` has the few states that cross them summarised again, with each
extreme cell as a gap, and keeps a `tally` of those cells. No row is ever left out.
"""
