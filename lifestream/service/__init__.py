"""Unattended use of a store: everything that the flows do which is not Prefect's."""
