"""A language model with a vision tower, whose micro-batches have an image or none."""

import random
from typing import Any

import torch
from transformers import Qwen2Config, Qwen2ForCausalLM, Qwen2Model

_NARROWER = 3  # so that the tower of a 7B model has about 0.7B weights
_PATCHES, _DUMMY_PATCHES = 1024, 4
_COINS = (True, True, False, False)  # shuffled for each step of 4 micro-batches, so that steps take equal times


class WithTower(Qwen2ForCausalLM):
    def __init__(self, config: Any, feeds_dummies: bool) -> None:
        """With ``feeds_dummies`` it runs the tower on a blank where there is no image, as stock ZeRO-3 needs."""
        super().__init__(config)
        heads = max(1, config.num_attention_heads // _NARROWER)
        width = heads * config.hidden_size // config.num_attention_heads
        sizes = {"hidden_size": width, "intermediate_size": config.intermediate_size // _NARROWER, "vocab_size": 1}
        attention = {"num_attention_heads": heads, "num_key_value_heads": heads, "attn_implementation": "sdpa"}
        self.tower = Qwen2Model(Qwen2Config(**sizes, **attention, num_hidden_layers=config.num_hidden_layers))
        self.projector = torch.nn.Linear(width, config.hidden_size)
        self._feeds_dummies = feeds_dummies
        self._random = random.Random(0)
        self._coins: list[bool] = []

    def forward(self, input_ids: torch.Tensor, **options: Any) -> Any:
        self._coins = self._coins or self._random.sample(_COINS, len(_COINS))
        has_image, embedded = self._coins.pop(), self.model.embed_tokens(input_ids)
        if has_image or self._feeds_dummies:
            patches = min(_PATCHES, input_ids.shape[1]) if has_image else _DUMMY_PATCHES
            image = embedded.new_ones(1, patches, self.projector.in_features)
            features = self.projector(self.tower(inputs_embeds=image, use_cache=False).last_hidden_state)
            embedded = embedded + has_image * features.mean(1, keepdim=True)
        return super().forward(inputs_embeds=embedded, **options)
