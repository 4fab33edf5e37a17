"""Ranks, the layout that cuts a model across them, and Fleet's classes around it."""
