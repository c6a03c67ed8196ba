"""The sparse linear classifier, by proximal Newton steps on working sets."""
