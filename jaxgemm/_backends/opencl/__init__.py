"""The OpenCL backend. docs/opencl.md says which module does what."""
