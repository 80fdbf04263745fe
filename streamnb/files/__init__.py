"""Reads files as records in bounded memory, and writes tables."""
