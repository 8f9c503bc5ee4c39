"""The text model inside a multimodal checkpoint. The rest of such a checkpoint is for images and sound."""

import re

from litmodel.checkpoint.hf_config import Settings
from litmodel.errors import LitModelError

# The outer model_type -> that of its text model, unless text_config says otherwise.
TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}

# The modules that no text passes through.
OTHER_SENSES = r"(model\.)?(visual|vision_(tower|embedder)|audio_tower|multi_modal_projector|embed_(vision|audio))\..*"

# They say how images and sound are prepared. A saved model gets a copy.
PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"


def is_multimodal(hf: Settings) -> bool:
    return str(hf.get("model_type")) in TEXT_TYPES


def text_settings(hf: Settings) -> Settings:
    """The config.json that the text model would have if it were alone."""
    if not is_multimodal(hf):
        return hf
    if not isinstance(text := hf.get("text_config"), dict):
        raise LitModelError(f"config.json of the type {hf['model_type']} needs a text_config.")
    outer = {key: hf[key] for key in ("eos_token_id", "quantization_config") if hf.get(key)}
    # The head belongs to the outer model, so its setting decides. Only Qwen's is off by default.
    default = text.get("tie_word_embeddings") if hf["model_type"].startswith("qwen") else True
    outer["tie_word_embeddings"] = bool(hf.get("tie_word_embeddings", default))
    return {"model_type": TEXT_TYPES[hf["model_type"]]} | text | outer


def with_text_settings(hf: Settings, changes: Settings) -> Settings:
    """config.json with these changes to its text model. The outer model's own copy of a key changes too."""
    if not is_multimodal(hf):
        return hf | changes
    outer = {key: value for key, value in changes.items() if key in hf or key == "tie_word_embeddings"}
    return hf | outer | {"text_config": hf["text_config"] | changes}


def is_of_other_senses(name: str) -> bool:
    return bool(re.fullmatch(OTHER_SENSES, name))


def text_name(name: str) -> str:
    """What a module or a tensor would be called if the text model were alone. Files have two spellings."""
    return re.sub(r"^model\.language_model\.", "model.", name).removeprefix("language_model.")


def outer_name(name: str, hf: Settings) -> str:
    """The reverse of `text_name`, in the newer spelling."""
    return re.sub(r"^model\.", "model.language_model.", name) if is_multimodal(hf) else name
