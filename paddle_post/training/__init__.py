"""Training. Start with `trainer.py`, which has the step; `loop.py` says when things happen."""
