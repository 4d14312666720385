"""Anisotropic Fourier Feature Positional Encoding for MONAI."""
