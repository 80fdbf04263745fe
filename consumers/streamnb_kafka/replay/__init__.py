"""Recomputes shards from the log, for a model as of any time or offset."""

lazy from streamnb_kafka.replay.point_in_time import learner_at

__all__ = ["learner_at"]
