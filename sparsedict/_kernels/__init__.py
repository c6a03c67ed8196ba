"""All Numba code. Kernels take arrays, allocate nothing and release the GIL."""
