"""A FastAPI application for a peer's model, optimized for speed. It also runs on Python 3.14."""

import heapq

from fastapi import FastAPI, Response
from msgspec.json import encode
from pydantic import BaseModel


class Query(BaseModel):
    traits: dict[str, str]
    top: int = 10


def create_app(predict):
    """`predict` maps traits to an iterable of (probability, category)."""
    app = FastAPI()

    @app.post("/v1/score")
    async def score_query(query: Query):
        top = heapq.nlargest(query.top, predict(query.traits))
        scores = [{"category": name, "probability": probability} for probability, name in top]
        return Response(encode({"scores": scores}), media_type="application/json")

    @app.get("/readyz")
    async def get_readiness():
        return {}

    return app
