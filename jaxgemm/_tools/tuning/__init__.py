"""The search for the fastest backend and config of each product."""
