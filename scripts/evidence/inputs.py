"""Writes the model and the tokenized text that all runs of a job start from."""

import json
import random
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

_FEWEST_WORDS = 8
_HELD_OUT = 32  # passages


def write_inputs(folder: Path, model_name: str, text: Path | None, length: int, trim: bool) -> dict[str, int]:
    """Returns the sizes of what it has written."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_pretrained(model_name)
    rows = tokenizer(_passages(text), truncation=True, max_length=length).input_ids
    if trim:
        tokenizer.pad_token = tokenizer.eos_token
        rows = _trim_vocabulary(model, rows, max(tokenizer.all_special_ids))
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    (folder / "text.json").write_text(json.dumps({"train": rows[_HELD_OUT:], "eval": rows[:_HELD_OUT]}))
    return {
        "weights": model.num_parameters(),
        "vocabulary": model.get_input_embeddings().num_embeddings,
        "training passages": len(rows) - _HELD_OUT,
        "held-out passages": _HELD_OUT,
        "tokens in the shortest": min(map(len, rows)),
        "tokens in the longest": max(map(len, rows)),
    }


def _passages(text: Path | None) -> list[str]:
    """The distinct paragraphs of a file, or of Python's language reference, in a fixed random order."""
    whole = text.read_text() if text else "\n\n".join(topics.values())
    paragraphs = (paragraph.split() for paragraph in whole.split("\n\n"))
    passages = sorted({" ".join(words) for words in paragraphs if len(words) >= _FEWEST_WORDS})
    if len(passages) < 2 * _HELD_OUT:
        raise SystemExit(f"The text needs {2 * _HELD_OUT} paragraphs of {_FEWEST_WORDS} words or more.")
    random.Random(0).shuffle(passages)
    return passages


def _trim_vocabulary(model: AutoModelForCausalLM, rows: list[list[int]], last_special: int) -> list[list[int]]:
    """Drops the tokens that the text lacks from the embedding and the head, and returns the renumbered text.

    The tokens up to the last special one keep their numbers, so that the tokenizer's padding stays valid.
    """
    kept = sorted({*range(last_special + 1), *(token for row in rows for token in row)})
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    with torch.no_grad():
        for weight in {weight for layer in layers for weight in layer.parameters()}:
            weight[: len(kept)] = weight[kept]
    model.resize_token_embeddings(len(kept))
    numbers = {token: number for number, token in enumerate(kept)}
    return [[numbers[token] for token in row] for row in rows]
