"""The in-memory model: shards, and the state components that they consist of."""
