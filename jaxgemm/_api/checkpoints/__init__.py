"""Files of weights: those that models are published in, and our own."""
