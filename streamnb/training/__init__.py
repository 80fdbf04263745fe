"""Fitting of the scorers' parameters."""
