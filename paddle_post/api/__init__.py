"""`generate`, `compare` and `merge-lora` as Python functions. Each shares its flags and its work with its command."""
