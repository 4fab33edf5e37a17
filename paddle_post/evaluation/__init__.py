"""The `generate` and `evaluate` commands, and the back end for lm-eval."""
