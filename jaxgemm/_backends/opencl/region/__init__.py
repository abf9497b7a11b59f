"""Many steps as one job: arrays that are only formulas until a kernel needs them in memory."""
