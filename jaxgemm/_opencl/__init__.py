"""The OpenCL backend.

Pure, and usable with no device: config, description, mali, defaults, rules, search, activation, kernels,
schedule, source. Talking to a driver: discovery, programs, memory, runtime, diagnose. `backend` joins the two.
"""
