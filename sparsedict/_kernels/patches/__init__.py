"""Copying between an array and its patches."""
