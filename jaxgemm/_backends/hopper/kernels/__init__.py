"""The kernels, in Pallas."""
