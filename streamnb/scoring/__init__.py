"""Ranks categories for a query, from a model's counts."""
