"""From a segmented heart to its volumes, beats and ejection fraction."""
