"""Convex–concave problems ``max_λ min_w g(w) − h(λ) − wᵀAλ``, exact or from a random sketch of A.

This is the method of Zhang, Yang, Jin and Zhou, "Sparse Learning for Large-scale and
High-dimensional Data: A Randomized Convex-concave Optimization Approach".
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
