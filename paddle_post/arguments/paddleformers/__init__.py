"""The configs of PaddleFormers and ERNIEKit, read as those programs read them."""
