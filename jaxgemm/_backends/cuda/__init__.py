"""What NVIDIA's cards share: their provider, and the passes that suit XLA's code for them."""
