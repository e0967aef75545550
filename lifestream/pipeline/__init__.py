"""The steps over a store, on Dask. `lifestream.Store` is their public face."""
