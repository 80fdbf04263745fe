"""The `basket` scorer: the chance that the next order contains a category."""
