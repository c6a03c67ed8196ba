"""The public coders, their options and their registry."""
