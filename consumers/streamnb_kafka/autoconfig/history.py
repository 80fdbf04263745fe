"""Matches the columns of an export to the fields of a topic, and chooses the cutover."""

from streamnb.normalization.timestamps import DAY_SECONDS
from streamnb_kafka.autoconfig.infer import SourceInferrer
from streamnb_kafka.autoconfig.profile import FieldProfile, Fields, find_field
from streamnb_kafka.autoconfig.request import InitRequest
from streamnb_kafka.autoconfig.target import create_target_error

_MIN_OVERLAP = 0.5


def _compute_overlap(first: FieldProfile, second: FieldProfile) -> float:
    return max(first.compute_overlap(second), second.compute_overlap(first))


def match_target(
    events: SourceInferrer, history: SourceInferrer, request: InitRequest
) -> tuple[FieldProfile, FieldProfile]:
    """Return the target's field in each source. Raises ConfigError unless they share values."""
    name, history_name = request.target, request.history_target
    fields, columns = events.sample.target_fields, history.sample.target_fields
    if name and not history_name and not find_field(name, fields) and find_field(name, columns):
        name, history_name = None, name
    targets = [events.select_target(name)] if name else events.list_targets()
    history_targets = history.list_targets()
    if history_name:
        history_targets = [history.select_target(history_name, "--history-target")]
        if name:
            return targets[0], history_targets[0]
    # Evidence in one source suffices, since the other must have the same values.
    pairs = [(field, column) for field in targets for column in history_targets]
    if not history_name:
        pairs += [(field, column) for field in targets for column in columns if not column.numbers]
    if not name:
        pairs += [(f, column) for column in history_targets for f in fields if not f.numbers]
    for field, column in pairs:
        if _compute_overlap(field, column) >= _MIN_OVERLAP:
            return field, column
    target = targets[0] if targets else events.select_target(None)
    problem = (
        f"No column of FILE has the values of the topic's target ({target.describe()}). If one of"
        " them has only products, add a catalogue with --lookup."
    )
    raise create_target_error(problem, f"--target '{target.selector}' --history-target", columns)


def match_trait(
    field: FieldProfile, columns: Fields, events: SourceInferrer, history: SourceInferrer
) -> FieldProfile | None:
    """Return the one of `columns` that has the same meaning and the same values as `field`."""
    if field is events.customer:
        return history.customer

    def rank(column: FieldProfile) -> tuple[bool, bool, float]:
        has_same_name = column.path[-1].casefold() == field.path[-1].casefold()
        is_related = has_same_name or bool(column.concepts & field.concepts - {"id", "unknown"})
        overlap = _compute_overlap(field, column)
        if field.numbers and column.numbers:  # unrelated numbers overlap, and related ones may not
            return has_same_name or (is_related and overlap >= _MIN_OVERLAP), has_same_name, overlap
        is_flag = field.compute_value_share("true false") == 1
        return overlap >= _MIN_OVERLAP and (is_related or not is_flag), is_related, overlap

    best = max((c for c in columns if c is not history.customer), key=rank, default=None)
    return best if best and rank(best)[0] else None


def choose_cutover(file_end: float, log_start: float) -> float:
    """Return `[history] until`, given the times of the file's last order and the log's first.

    The export may lack some orders of its last instant, or of its last day if it has only dates.
    So the log supplies those if it has them.
    """
    if log_start <= file_end:
        return file_end
    has_only_dates = file_end % DAY_SECONDS == 0
    return file_end + DAY_SECONDS if has_only_dates else min(file_end + 1, log_start)
