"""Counts of whole orders: by factor, by recency, and by pair of categories."""
