"""The `compare` command: models answer the same prompts, and rewards or a judge say whose replies are better."""
