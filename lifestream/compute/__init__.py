"""Where tasks run: threads or a Dask cluster, within a memory budget."""
