"""The fusions that a graph gets as it is loaded, and the kernels generated for them."""
