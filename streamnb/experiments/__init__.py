"""Joins the decision log with orders, and reports the result of an experiment."""
