"""The one budget for false alarms, and the least change that any test reports."""

BUDGET = {
    "features": 0.01,
    "distance": 0.005,
    "columns": 0.0025,
    "ends": 0.0015,
    "axes": 0.001,
    "calendar": 0.0025,
    "slow": 0.0025,
    "score": 0.0025,
    "outputs": 0.0025,
}
"""For each family of tests, the chance that it flags a harmless window. They sum to 3%.

A family's tests share its chance by Bonferroni's rule. Few streams get every family, and those
that they get overlap, so about 1% of harmless windows are flagged.
"""

LEAST_FLOOR = 0.02
"""In nats: a mean that moved by 0.14σ. Less than this is never flagged."""

GROSS_SHIFT = 5.0
"""In standard deviations. A check that cannot see this much does not call a state harmless."""
