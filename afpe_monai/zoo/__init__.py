"""Finished bundles: finding, loading, predicting, packing and serving them."""
