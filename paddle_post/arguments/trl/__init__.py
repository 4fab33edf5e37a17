"""The configs of TRL, and of open-r1 and the alignment handbook, which are built on it."""
