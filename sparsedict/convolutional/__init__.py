"""Convolutional sparse coding: a signal is modeled as a sum of filters convolved with sparse codes."""
