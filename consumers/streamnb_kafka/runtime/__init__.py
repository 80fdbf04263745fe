"""The long-running worker and its background maintenance."""
