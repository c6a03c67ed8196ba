"""Kernels for convolutional coding and filter learning. Each call processes one tile of a signal."""
