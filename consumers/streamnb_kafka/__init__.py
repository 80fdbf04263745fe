"""The runtime around the core: connectors, the worker, operations, the server and the CLI."""

lazy from streamnb_kafka.operations.decide import open_decider

__all__ = ["open_decider"]
