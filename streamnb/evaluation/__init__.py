"""Measures how well a model predicts orders that it has not learned yet."""
