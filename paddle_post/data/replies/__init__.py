"""From what a model wrote back to a message, with its reasoning and its tool calls."""
