"""Finds the steps that each product's kernel can take over, once JAX has finished transforming them."""
