"""The options that several commands share: loading a model, and sampling from it."""

from jsonargparse import Namespace

from litmodel.api import LLM
from litmodel.cli.parser import Parser, arguments_for
from litmodel.sampling import SamplingParams


def add_loading(parser: Parser) -> None:
    parser.add_model("A folder or a Hub id: a model, or an adapter, which names its base.")
    parser.add_function_arguments(LLM.load, skip={"source", "adapter", "device"})
    parser.add_argument("--adapter", type=str, help="A folder or a Hub id: an adapter to put on MODEL.")
    parser.add_argument("--device", type=str, help="cpu, cuda, cuda:N or mps. By default, a GPU if there is one.")


def load(args: Namespace) -> LLM:
    return LLM.load(args.model, **arguments_for(LLM.load, args))


def add_sampling(parser: Parser) -> None:
    names = parser.add_class_arguments(SamplingParams, skip={"stop"})
    parser.set_defaults({name: None for name in names if name != "ignore_eos"})  # None: as the model asks
    parser.add_argument("--stop", action="append", help="Text that ends the output. Repeat the flag for several.")
    parser.epilog = "Sampling options left unset come from the model's generation_config.json."


def sampling(args: Namespace) -> dict[str, object]:
    """The sampling options that were given, checked now so that a slip does not wait for the model to load."""
    options = {name: value for name, value in arguments_for(SamplingParams, args).items() if value is not None}
    SamplingParams(**options)
    return options
