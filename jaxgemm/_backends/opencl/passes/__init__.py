"""The pass that draws regions: stretches of a graph that run on the OpenCL device in one callback."""
