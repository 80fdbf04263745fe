"""The snapshot format, and the stores that hold it."""
