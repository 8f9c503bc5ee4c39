import pytest
from tiny import VOCAB, load, save_tokenizer
from tiny_adapters import save_adapter

from litmodel.tokenizer import Tokenizer

ADAPTERS = {
    "small": {"r": 2},
    "wide": {"r": 19, "target_modules": "all-linear", "use_rslora": True},
    "ends": {"r": 4, "target_modules": ["embed_tokens", "lm_head", "down_proj"]},
    "grown": {"vocab_size": VOCAB + 2, "modules_to_save": ["embed_tokens", "lm_head"]},
}


@pytest.fixture(scope="session")
def adapters(llama, tmp_path_factory):
    """name -> (folder, PEFT's model), of mixed ranks and targets."""
    found = {}
    for name, settings in ADAPTERS.items():
        folder = tmp_path_factory.mktemp(name)
        found[name] = folder, save_adapter(llama, folder, **settings)
    save_tokenizer(folder)
    tokenizer = Tokenizer(folder)
    tokenizer.add_tokens(["<a>", "<b>", "<c>", "<d>"])  # two take the base's spare rows, and two are new
    tokenizer.save(folder)
    return found


@pytest.fixture
def llm(llama, adapters):
    return load(llama, adapters={name: folder for name, (folder, _) in adapters.items()})
