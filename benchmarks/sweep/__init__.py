"""Benchmarks of the public functions, estimators and commands on shapes that were not used for tuning."""

from . import coding, commands, estimators, filters, images, learning, scaling

__all__ = ["coding", "commands", "estimators", "filters", "images", "learning", "scaling"]
