"""Which configs fit a product, and which to prefer. Needs no driver."""
