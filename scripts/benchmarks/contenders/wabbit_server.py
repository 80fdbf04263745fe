"""FastAPI with Vowpal Wabbit, trained on rows.json. It runs on Python 3.14."""

from scripts.benchmarks.contenders.peer_server import create_app
from scripts.benchmarks.contenders.wabbit import format_features, read_json, train_workspace

workspace, categories = train_workspace(read_json("rows.json"))
app = create_app(
    lambda traits: zip(workspace.predict(format_features(traits)), categories, strict=True)
)
