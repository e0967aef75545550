"""Prefect flows over the steps of a lifestream store."""
