"""The data of `lifestream demo`."""
