"""Faster operations that stand in for the stock ones: fused kernels, flash attention and CUDA graphs."""
