"""Keeps the same bytes from counting both as a learned file and as the [file] log."""

from streamnb.errors import ConflictError
from streamnb.files.input_file import InputFile
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import Source
from streamnb_kafka.connectors.file_log import has_cursor
from streamnb_kafka.context import AppContext


def _find_prefix_of_log(context: AppContext, files: list[Source]) -> Source | None:
    config = context.config
    if not (files and config.file and (path := config.resolve_path(config.file.path)).is_file()):
        return None
    fingerprint = InputFile(path).compute_fingerprint({file.byte_count for file in files})
    digests = {fingerprint.digest, *fingerprint.prefix_digests}
    return next((file for file in files if file.stream_id in digests), None)


def _can_count_twice(context: AppContext) -> bool:
    config = context.config
    return config.cutover is None and not (
        config.events == config.history and config.events.ledger_key
    )


def check_new_log(context: AppContext, spec: ModelSpec) -> None:
    """Raise ConflictError if the log starts with the content of a learned file."""
    files = [source for source in spec.sources.values() if source.kind == "file"]
    if _can_count_twice(context) and (file := _find_prefix_of_log(context, files)):
        raise ConflictError(
            f"The log starts with the content of {file.name}, which was learned as a file, so its"
            f" events would count twice. Run `streamnb undo --file {file.name} --apply` first."
        )


def check_new_file(
    context: AppContext, spec: ModelSpec, input_file: InputFile, file: Source
) -> None:
    """Raise ConflictError if `file` is a copy of the log, or a log that was rotated."""
    logs = {key: s for key, s in spec.sources.items() if s.kind == "partition"}
    if not (logs and context.config.file and _can_count_twice(context)):
        return
    repository = context.repository
    for source_id, key in repository.find_latest_shards(spec, logs).items():
        cursor = repository.read_shard(key).cursor
        if has_cursor(input_file.path, logs[source_id].stream_id, cursor) or (
            logs[source_id].end is None and _find_prefix_of_log(context, [file])
        ):
            raise ConflictError(
                f"{file.name} has the lines that were learned from the log {logs[source_id].name},"
                " so they would count twice. Nothing was added. If it contains other orders, pass"
                " --add."
            )
