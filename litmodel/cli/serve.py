"""litmodel serve"""

import os
import sys
import warnings
from contextlib import suppress
from importlib.util import find_spec
from ipaddress import ip_address
from typing import Any

from jsonargparse import Namespace

from litmodel.cli import options
from litmodel.cli.parser import Parser, arguments_for
from litmodel.engine.grammar import vocabulary_for
from litmodel.engine.server import EngineThread, ModelServer
from litmodel.errors import LitModelError
from litmodel.serve.limits import Limits


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--host", type=str, default="127.0.0.1", help="The address to listen on.")
    parser.add_argument("--port", type=int, default=8000, help="The port to listen on. 0 takes any free one.")
    parser.add_argument("--api_key", type=str, help="The key that clients must send. By default, LITMODEL_API_KEY.")
    parser.add_argument("--model_name", type=str, help="What clients call the base model. By default, MODEL.")
    about = "Let clients load adapters from this machine's folders or the Hub, and remove them."
    parser.add_argument("--allow_adapter_loading", type=bool, default=False, help=about)
    about = (
        """Web pages that a browser may let call this server, such as '["http://localhost:3000"]'. By default none."""
    )
    parser.add_argument("--cors_origins", type=list[str] | str, help=about)
    options.add_loading(parser)
    parser.add_class_arguments(ModelServer, skip={"llm"})
    parser.add_class_arguments(Limits)


def run(args: Namespace) -> None:
    for package in ("fastapi", "pydantic", "uvicorn"):
        if not find_spec(package):
            raise LitModelError(f'Serving needs {package}. Install it with: pip install "litmodel[serve]"')
    from litmodel.serve.app import make_app
    from litmodel.serve.web import WebServer, listen

    limits = Limits(**arguments_for(Limits, args))
    name = args.model_name or args.model
    api_key = _api_key(args)
    if name in (args.adapters or {}):
        raise LitModelError(f"The base model and an adapter are both named {name!r}. Set another --model_name.")

    with listen(args.host, args.port) as listener:
        host, port = listener.getsockname()[:2]
        if api_key is None and not ip_address(host).is_loopback:
            warnings.warn(f"Anyone who can reach {host} can use this server. Set --api_key.", stacklevel=1)
        frontend = options.load(args).frontend
        server = EngineThread(frontend, **arguments_for(ModelServer, args))
        try:
            _warm_up(server, args.max_batch_size)
            origins = [args.cors_origins] if isinstance(args.cors_origins, str) else args.cors_origins or []
            loading = args.allow_adapter_loading
            app = make_app(server, name, limits, api_key=api_key, allow_adapter_loading=loading, cors_origins=origins)
            web = WebServer(app, server)
            web.stop_on_signals()
            url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
            print(f"Serving {', '.join([name, *frontend.adapter_names])} at {url} (Ctrl-C stops)", file=sys.stderr)
            web.run([listener])
        finally:
            server.close(cancel=True)


def _warm_up(server: EngineThread, max_batch_size: int) -> None:
    """Compile and check the kernels now, so that no client waits for that. They differ with the batch's size."""
    frontend = server.frontend
    with suppress(LitModelError):  # only a request that needs a grammar has to hear why there can be none
        vocabulary_for(frontend.processor().require_tokenizer(), frontend.processor().vocab_size)
    prompt = [0] * min(2, frontend.max_seq_length - 1)
    on_gpu = frontend.model.device.type == "cuda"
    sizes = [2**power for power in range(max_batch_size.bit_length() + 1)] if on_gpu else [1, 3, 7, 16]
    options: dict[str, Any] = {"max_new_tokens": 4, "ignore_eos": True, "num_beams": 1}
    for name in [None, *frontend.adapter_names[:1]]:
        for size in sorted({min(size, max_batch_size) for size in sizes}):
            states = [frontend.make_request(prompt, options, adapter_name=name) for _ in range(size)]
            for request in [server.submit(state) for state in states]:
                request.result()


def _api_key(args: Namespace) -> str | None:
    key = os.environ.get("LITMODEL_API_KEY") if args.api_key is None else args.api_key
    if key is not None and not key.strip():  # most likely an unset shell variable, which must not open the server
        raise LitModelError("The API key is empty. Give one, or leave out both --api_key and LITMODEL_API_KEY.")
    return key
