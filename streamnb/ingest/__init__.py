"""The pipeline that parses records and applies them to shards."""
