"""Regimes that last: counting `pairs` of cells far apart, `lasting` fits, and describing them."""
