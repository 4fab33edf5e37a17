"""One decoder, its configuration, and where its weights lie in Hugging Face's tensors."""
