"""One folder or file for each kind of device: its kernels, and how their configs are chosen."""
