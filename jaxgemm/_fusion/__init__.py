"""Folds the steps after a product into its kernel, once no transformation can follow."""
