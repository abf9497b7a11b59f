"""Mosaic kernels for TPU."""
