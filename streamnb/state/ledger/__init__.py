"""The order ledger, which remembers what each order added so that a later event can change it."""
