"""Reads a model's state through public interfaces, for the generator and for the tests."""

import lzma
import shutil
from pathlib import Path

import msgpack

TALLY_FIELDS = (
    *("lines", "orders", "refunds", "refused", "ignored", "duplicates", "left_out"),
    *("refunds_not_applied", "skipped_lines"),
)
CELL_KEY_SEPARATOR = "|"


def copy_case(case_directory, destination):
    """Copy a case with new modification times, and decompress its `.xz` input files."""
    shutil.copytree(case_directory, destination, copy_function=shutil.copyfile)
    for path in destination.glob("*.xz"):
        path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
        path.unlink()
    return destination


def append_file(source, destination):
    with Path(destination).open("ab") as file:
        file.write(Path(source).read_bytes())


def read_object(path):
    """Return the body of a format 1 object."""
    magic, version, body, _checksum = msgpack.unpackb(path.read_bytes())
    assert (magic, version) == ("streamnb", 1), path
    return body


def get_counts(learner, factors):
    """Return the observations, the tallies, and the cells of each of `factors`."""
    return {
        "observations": learner.observations,
        "tallies": {name: getattr(learner.tallies, name) for name in TALLY_FIELDS},
        "factors": {
            CELL_KEY_SEPARATOR.join([*traits, learner.target]): {
                CELL_KEY_SEPARATOR.join(cell): count
                for cell, count in learner.factor(*traits).counts().items()
            }
            for traits in factors
        },
    }


def get_scores(learner, queries, scorers):
    """Return, for each scorer and query, the probability and lift by category."""
    return {
        scorer: [
            {
                score.category: [score.probability, score.lift]
                for score in learner.score(query, scorer=scorer)
            }
            for query in queries
        ]
        for scorer in scorers
    }


def get_explanations(learner, query):
    """Return the reasons for the top category, keyed by trait values: equal shares can tie."""
    explanations = {}
    for scorer in ("naive", "blend"):
        (score,) = learner.score(query, top=1, scorer=scorer, explain=True)
        explanations[scorer] = {
            "category": score.category,
            "joint": score.joint,
            "evidence_ratio": score.evidence_ratio,
            "reasons": {
                CELL_KEY_SEPARATOR.join(map("=".join, sorted(reason.traits.items()))): {
                    name: getattr(reason, name) for name in ("effect", "share", "count", "total")
                }
                for reason in score.reasons
            },
        }
    return explanations


def get_model_state(learner, probe):
    """Return the counts, scores and explanations for `probe`: factors, queries and scorers.

    Factors and query traits that `learner` lacks (it predates a migration) are omitted.
    """
    absent_traits = {trait for traits in probe["factors"] for trait in traits} - {*learner.traits}
    factors = [traits for traits in probe["factors"] if absent_traits.isdisjoint(traits)]
    queries = [
        {trait: value for trait, value in query.items() if trait not in absent_traits}
        for query in probe["queries"]
    ]
    state = {
        "counts": get_counts(learner, factors),
        "scores": get_scores(learner, queries, probe["scorers"]),
        "as_of": learner.answer(queries[0], scorer="naive").as_of,
    }
    if "blend" in probe["scorers"]:
        state["explanations"] = get_explanations(learner, queries[0])
    return state


def get_state_without_blend(learner, probe):
    """For a model whose blend may be refitted: the fit uses float32 and varies between CPUs."""
    scorers = [scorer for scorer in probe["scorers"] if scorer != "blend"]
    return get_model_state(learner, probe | {"scorers": scorers})
