"""The feature schema, vocabularies, lookups and encoded orders."""
