"""The stored form of a model: its folder, settings, configs, metadata and weights."""
