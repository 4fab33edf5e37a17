"""Replies that call the user's tools and act in the user's environments. Start with `sampler.py`."""
