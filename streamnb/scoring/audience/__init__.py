"""Ranks customers by their chance to buy a category within a period."""
