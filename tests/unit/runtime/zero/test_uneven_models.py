"""Models from transformers whose ranks run different modules train under ZeRO as in plain torch."""

import deepspeed.comm as dist
import pytest
import torch
from deepspeed.accelerator import get_accelerator
from harness import DistributedTest
from harness.training import engine_for, make_config
from harness.uneven import whole_weights

VOCABULARY, IMAGE_TOKEN, MICRO_BATCHES = 50, 49, 6
SMALL = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}


def vision_and_language():
    from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaForConditionalGeneration

    vision = CLIPVisionConfig(**SMALL, intermediate_size=16, image_size=8, patch_size=4)
    text = LlamaConfig(**SMALL, intermediate_size=16, vocab_size=VOCABULARY)
    return LlavaForConditionalGeneration(
        LlavaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE_TOKEN)
    )


def layer_drop():
    from transformers import OPTConfig, OPTForCausalLM

    return OPTForCausalLM(
        OPTConfig(**SMALL, ffn_dim=16, word_embed_proj_dim=16, vocab_size=VOCABULARY, layerdrop=0.4, dropout=0.0)
    )


def a_module_per_expert():
    from transformers import SwitchTransformersConfig, SwitchTransformersForConditionalGeneration

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "vocab_size": VOCABULARY, "num_experts": 12}
    depths = dict.fromkeys(
        ("num_layers", "num_decoder_layers", "num_sparse_encoder_layers", "num_sparse_decoder_layers"), 2
    )
    config = SwitchTransformersConfig(
        **sizes, **depths, dropout_rate=0.0, router_jitter_noise=0.0, decoder_start_token_id=0
    )
    return SwitchTransformersForConditionalGeneration(config)


MODELS = {build.__name__: build for build in (vision_and_language, layer_drop, a_module_per_expert)}


def loss_of(model, name, rank, micro_batch):
    torch.manual_seed(100 * micro_batch + rank)  # LayerDrop draws from it too
    tokens = torch.randint(2, IMAGE_TOKEN, (1, 6))
    inputs = {"input_ids": tokens, "labels": tokens.clone()}
    if name == "vision_and_language" and (rank + micro_batch) % 3 == 2:
        tokens[0, :4] = IMAGE_TOKEN
        inputs["pixel_values"] = torch.randn(1, 3, 8, 8)
    device = get_accelerator().current_device_name()
    return model(**{key: value.to(device) for key, value in inputs.items()}, use_cache=False).loss


def in_plain_torch(name):
    """Also returns whether the ranks ever gave gradients to different weights."""
    torch.manual_seed(0)
    model, ranks, differed = MODELS[name]().to(get_accelerator().current_device_name()), dist.get_world_size(), False
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.SGD(params, lr=0.1, momentum=0.5)
    for micro_batch in range(MICRO_BATCHES):
        losses = [loss_of(model, name, rank, micro_batch) / ranks / 2 for rank in range(ranks)]
        by_rank = [torch.autograd.grad(loss, params, allow_unused=True) for loss in losses]
        for param, gradients in zip(params, zip(*by_rank, strict=True), strict=True):
            differed |= len({gradient is None for gradient in gradients}) > 1
            so_far = param.grad if micro_batch % 2 else torch.zeros_like(param)
            param.grad = sum((gradient for gradient in gradients if gradient is not None), so_far)
        if micro_batch % 2:
            optimizer.step()
    return torch.cat([param.detach().reshape(-1) for param in model.parameters()]).cpu(), differed


class TestUnevenModels(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("stage", [1, 2, 3])
    @pytest.mark.parametrize("name", MODELS)
    def test_as_plain_torch(self, name, stage):
        with engine_for(make_config(stage, gradient_clipping=0), MODELS[name]) as engine:
            for micro_batch in range(MICRO_BATCHES):
                # As accelerate does. Some releases would divide both the loss's gradient and that of the logits.
                engine.backward(loss_of(engine, name, dist.get_rank(), micro_batch) / 2, scale_wrt_gas=False)
                engine.step()
            weights = whole_weights(engine.module)
        expected, differed = in_plain_torch(name)
        assert differed
        torch.testing.assert_close(weights, expected, rtol=1e-3, atol=1e-4)
