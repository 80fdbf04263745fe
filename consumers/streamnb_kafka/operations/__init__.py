"""One-shot operations. Each returns a struct and prints nothing."""
