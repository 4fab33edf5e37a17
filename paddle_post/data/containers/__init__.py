"""From a path or a hub name to files, and from a file to numbered records."""
