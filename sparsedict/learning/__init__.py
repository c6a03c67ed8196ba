"""Dictionary learning on arrays. This package does no file I/O."""
