"""The layout of the ranks, and the engine that runs forward and backward passes on it."""
