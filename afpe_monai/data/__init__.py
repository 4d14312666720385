"""Files, data sets and the transforms between them and a network."""
