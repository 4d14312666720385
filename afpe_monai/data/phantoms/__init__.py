"""Generated data with a known answer, for demos and tests. Scores on it say nothing about real images."""
