"""Metrics, statistics and reports, from arrays and files."""
