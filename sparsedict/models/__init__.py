"""Dictionaries, hierarchies and filters, behind one `Model` protocol, and their preprocessing."""
