"""Readers and writers for third-party file formats, lazy arrays, and axis inference."""
