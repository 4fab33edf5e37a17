"""PaddleNLP's files, read as Hugging Face's tensors and written from them. NumPy only."""
