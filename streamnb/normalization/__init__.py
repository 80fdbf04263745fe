"""Canonical forms of values, numbers and timestamps."""
