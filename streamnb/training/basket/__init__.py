"""Fitting of the basket scorer."""
