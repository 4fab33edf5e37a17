"""Model files: Hugging Face's, PaddleNLP's, adapters and our checkpoints, and conversion between them."""
