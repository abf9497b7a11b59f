"""All that talks to a driver, through pyopencl."""
