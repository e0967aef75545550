"""The steps over a store, on Dask. `lifestream.Store` has them as methods."""
