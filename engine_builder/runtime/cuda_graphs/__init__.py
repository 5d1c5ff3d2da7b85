"""One cache of CUDA graphs, and the rules that say which sizes share a graph."""
