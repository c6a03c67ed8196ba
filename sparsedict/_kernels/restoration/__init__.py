"""Kernels for denoising and inpainting, which access patches in place in a flattened array."""
