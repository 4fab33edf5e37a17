"""The spec and the families, which need no Paddle; and the one decoder that is built from a spec."""
