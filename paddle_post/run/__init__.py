"""The output folder: which run it holds, its checkpoints and metrics, and where a launch resumes."""
