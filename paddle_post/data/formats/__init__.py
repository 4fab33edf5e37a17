"""The layouts of rows. A format is one small adapter from a row to samples; `registry.py` lists them."""
