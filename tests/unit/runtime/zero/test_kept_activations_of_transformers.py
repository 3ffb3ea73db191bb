"""A `memory_budget` serves checkpointing as transformers calls it, with and without PEFT, and changes no bit."""

import gc
import warnings

import pytest
import torch
from harness import DistributedTest
from harness.training import engine_for, local_weights, make_config


def qwen(is_reentrant, has_lora):
    import peft
    from transformers import Qwen2Config, Qwen2ForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = Qwen2ForCausalLM(Qwen2Config(num_hidden_layers=3, vocab_size=64, attention_dropout=0.1, **sizes))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    adapters = peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.1)
    return (peft.get_peft_model(model, adapters) if has_lora else model).train()


def weights_and_blocks_kept(stage, budget, model):
    gc.collect()
    zero = {"stage3_prefetch_bucket_size": 4096}
    config = make_config(stage, zero, {"memory_budget": budget}, gradient_accumulation_steps=1)
    with engine_for(config, model) as engine:
        for length in (8, 8, 6, 7, 8, 5):
            tokens = torch.randint(64, (2, length), device=engine.device) + engine.global_rank
            engine.backward(engine(input_ids=tokens % 64, labels=tokens % 64, use_cache=False).loss)
            engine.step()
        return local_weights(engine), budget != "auto" and engine._spending.activations.blocks_kept


class TestTransformers(DistributedTest):
    @pytest.mark.parametrize("has_lora", [False, True], ids=["full", "lora"])
    @pytest.mark.parametrize("is_reentrant", [False, True], ids=["non_reentrant", "reentrant"])
    @pytest.mark.parametrize("stage", [2, 3])
    def test_same_bits(self, stage, is_reentrant, has_lora):
        expected, _ = weights_and_blocks_kept(stage, "auto", lambda: qwen(is_reentrant, has_lora))
        weights, kept = weights_and_blocks_kept(stage, "1000GB", lambda: qwen(is_reentrant, has_lora))
        assert torch.equal(weights, expected) and kept == 3
