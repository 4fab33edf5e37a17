"""Packs to per-reply scores on any layout, and the reference model's scores."""
