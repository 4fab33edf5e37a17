"""The teacher of distillation: held beside the student, or replaced by its stored scores."""
