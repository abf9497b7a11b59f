"""JAX primitives for the operations, with their derivative, batching and sharding rules."""
