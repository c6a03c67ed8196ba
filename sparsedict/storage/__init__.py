"""This package's HDF5 format, and queries on stored codes. docs/file-format.md specifies the layout."""
