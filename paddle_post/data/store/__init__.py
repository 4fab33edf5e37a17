"""The prepared store: how it is built, on all cores and through a cache, and how it is read."""
