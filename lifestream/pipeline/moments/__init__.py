"""Each state's moments, computed on Dask and cached in the store."""
