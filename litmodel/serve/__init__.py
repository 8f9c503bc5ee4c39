"""OpenAI's HTTP API in front of the engine.

A request's way: `web` listens, `app` routes it and checks its key and size, `protocol` reads its JSON, `reply` follows
it through the engine, and `responses` writes the JSON that goes back.

Nothing is imported here, so that `limits` can be read without the `serve` extra.
"""
