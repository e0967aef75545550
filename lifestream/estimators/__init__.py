"""Estimators in scikit-learn's style, over the mathematics."""
