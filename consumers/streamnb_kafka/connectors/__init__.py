"""Clients for event logs (Kafka, or an append-only file) and for the Schema Registry."""
