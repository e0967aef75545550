"""Reading users' files, and the Zarr store. Internal: the public names are in `lifestream`."""
