"""Patches of signals, images and volumes: their grid, extraction, averaging and tiling."""
