"""From samples to token paths: the tokenizer, chat templates, scored spans and lengths."""
