"""The one training loop, with what comes before it and what it writes."""
