"""Fixtures for the tests that use a broker."""

import pytest

from streamnb_kafka.connectors.kafka_internals import FrameReceiver


@pytest.fixture
def frame_sizes(monkeypatch):
    """The size of each response that a FrameReceiver decodes during the test."""
    sizes, decode_frames = [], FrameReceiver.decode_frames

    def record_frame_sizes(receiver, frames):
        sizes.extend(len(frame._buffer) for frame in frames)
        return decode_frames(receiver, frames)

    monkeypatch.setattr(FrameReceiver, "decode_frames", record_frame_sizes)
    return sizes
