"""JAX: the array adapter, and the primitives that run the CPU kernels inside XLA."""
