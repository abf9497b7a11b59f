"""Mosaic GPU kernels for NVIDIA Hopper (H100, H200)."""
