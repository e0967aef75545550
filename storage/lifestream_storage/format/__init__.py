"""The store on disk: immutable Zarr folders, and the log of commits that names them."""
