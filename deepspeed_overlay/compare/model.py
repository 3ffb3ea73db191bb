"""Checks and builds the model. transformers is slow to import, so each function does that when it must."""

import importlib.util
from pathlib import Path
from typing import Any

from . import CompareError, one_line
from .job import Model

_SEQUENCE_LENGTH = 128
_WEIGHT_SUFFIXES = (".safetensors", ".bin")
_BUILT_IN = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "vocab_size": 4096,
}


def find_model(source: str | None, sequence_length: int | None = None, needs_peft: bool = False) -> Model:
    """Also downloads the weights, so that the ranks find them in the cache."""
    for library in ("transformers", "peft")[: 1 + needs_peft]:
        if importlib.util.find_spec(library) is None:
            raise CompareError(f"the built-in job needs {library}: pip install {library}, or give a command after --")
    length = sequence_length or _SEQUENCE_LENGTH
    if source is None:
        return Model(None, False, _BUILT_IN["hidden_size"], _BUILT_IN["vocab_size"], length)
    pretrained = True
    if (folder := Path(source).expanduser()).is_dir():
        if not (folder / "config.json").is_file():
            raise CompareError(f"the model folder {source} has no config.json")
        source, pretrained = str(folder), any(file.suffix in _WEIGHT_SUFFIXES for file in folder.iterdir())
    elif folder.exists() or source.startswith((".", "/", "~")):
        raise CompareError(f"the model {source} is not a folder")

    import transformers

    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"{config.model_type} is not a causal language model")
        text = config.get_text_config()
        positions = getattr(text, "max_position_embeddings", None) or length
        if (sequence_length or 0) > positions:
            raise ValueError(f"it takes at most {positions} tokens, and --sequence-length is {sequence_length}")
        if pretrained:
            transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto", trust_remote_code=False)
        return Model(source, pretrained, text.hidden_size, text.vocab_size, min(length, positions))
    except Exception as error:  # the hub client, the file formats and each architecture raise their own
        raise CompareError(f"can't load the model {source}: {one_line(error)}") from error


def build_model(model: Model, dtype: Any) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

    # The fused attention kernels sum their gradients in no fixed order, so even two stock runs would differ.
    options = {"dtype": dtype, "attn_implementation": "eager", "trust_remote_code": False}
    if model.pretrained:
        module = AutoModelForCausalLM.from_pretrained(model.source, **options)
    elif model.source is None:
        module = AutoModelForCausalLM.from_config(LlamaConfig(**_BUILT_IN), **options)
    else:
        config = AutoConfig.from_pretrained(model.source, trust_remote_code=False)
        module = AutoModelForCausalLM.from_config(config, **options)
    if model.checkpointing:
        module.gradient_checkpointing_enable({"use_reentrant": True})  # older releases fail with the other kind
        module.enable_input_require_grads()
    if model.lora_rank:
        from peft import LoraConfig, get_peft_model

        adapters = LoraConfig(r=model.lora_rank, target_modules="all-linear")
        module = get_peft_model(module, adapters, autocast_adapter_dtype=False)
    return module.train()
