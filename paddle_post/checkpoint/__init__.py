"""Models and checkpoints on disk, in files that name no parallel layout."""
