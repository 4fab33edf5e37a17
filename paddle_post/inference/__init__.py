"""Sampling and likelihoods, on the decoder that trains."""
