"""Keys and bytes, on a local disk or an object store, with the same guarantees on both."""
