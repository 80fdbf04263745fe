"""Chooses the promotion for a box, assigns experiment arms, and logs decisions."""
