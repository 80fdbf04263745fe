"""Decodes records, and extracts the orders in them."""
