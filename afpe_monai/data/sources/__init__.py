"""Data sets in the layouts in which people have them."""
