"""OpenAI's HTTP API in front of a ModelServer.

A request's way: `app` routes it, `guards` check its key and size, `order` reads its JSON, `jobs` tokenises it,
`progress` follows it through the engine, and `reply` sends it back in one of the `shapes`.

Nothing is imported here, so that `limits` can be read without the `serve` extra.
"""
