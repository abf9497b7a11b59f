"""`accelerate`: reruns a traced function with its products, and what follows them, on the kernels."""
