"""Describes an engine in JSON values that are equal only if every bit is."""

import hashlib

import deepspeed
import torch


def digest(tensor):
    return hashlib.sha1(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy()).hexdigest()


def weights_of(module):
    with deepspeed.zero.GatheredParameters(list(module.parameters())):
        return {name: digest(param) for name, param in module.named_parameters()}


def state_of(engine):
    """The whole model, and this rank's part of the optimizer's state."""
    moments = engine.optimizer.optimizer.state.values()
    return {
        "weights": weights_of(engine.module),
        "optimizer": [{name: digest(torch.as_tensor(value)) for name, value in state.items()} for state in moments],
    }


def fixes_of(engine):
    """As in `harness.training`, which a rank can't import: that would put the fixes in force in the hook's place."""
    optimizer = engine.optimizer
    coordinator = getattr(getattr(optimizer, "parameter_offload", optimizer), "param_coordinator", None)
    holders = {"reducer": optimizer, "module_hooks": coordinator}
    return [name for name, holder in holders.items() if getattr(holder, name, None)]
