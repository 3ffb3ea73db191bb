"""Configurations and models that must train to stock's weights: name -> (stages, config changes, model arguments)."""

from .models import WIDTH
from .training import LAYER, SMALL_MODEL, make_config

ALL = (1, 2, 3)
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}}  # overflows at first
FP32_SUMS = {**BF16, "data_types": {"grad_accum_dtype": "fp32"}}
FP32_WIRE = {**BF16, "communication_data_type": "fp32"}
UNEVEN = {"hidden": (WIDTH, 7, 5 * WIDTH, 5 * WIDTH + 1, 1, WIDTH)}  # oversized, and not divisible by the ranks
OFFLOAD = {"device": "cpu", "pin_memory": True}
GRANULAR = {"stage3_module_granularity_threshold": LAYER}  # makes each block a leaf module
LINEAR_CLASSES = ["torch.nn.Linear", "harness.models.Projection"]
AUTOCAST = {"enabled": True, "dtype": "bfloat16", "lower_precision_safe_modules": LINEAR_CLASSES}

FIXED = {
    "plain": (ALL, {}, {}),
    "no_accumulation": (ALL, {"gradient_accumulation_steps": 1}, {}),
    "uneven_sizes": (ALL, {}, UNEVEN),
    "one_bucket": (ALL, {"zero": {"reduce_bucket_size": 100 * LAYER, "stage3_prefetch_bucket_size": 1e6}}, {}),
    "smallest_budgets": (ALL, {"overlay": {"reduce_budget": 0, "prefetch_budget": 0}}, UNEVEN),
    "bf16_clipped": (ALL, {**BF16, "gradient_clipping": 0.1}, UNEVEN),
    "fp16_overflow": (ALL, FP16, {}),
    "fp32_communication": (ALL, FP32_WIRE, UNEVEN),
    "fp32_accumulation": ((2, 3), FP32_SUMS, UNEVEN),
    "fp16_with_fp32_sums": ((1,), {**FP32_SUMS, "bf16": {}, "fp16": {"enabled": True, "loss_scale": 8}}, UNEVEN),
    "autocast": (ALL, {"torch_autocast": AUTOCAST}, UNEVEN),
    "all_reduce": ((1, 2), {"zero": {"reduce_scatter": False}}, UNEVEN),
    "predivided": ((1, 2), {"zero": {"reduce_scatter": False}, "gradient_predivide_factor": 3, **BF16}, UNEVEN),
    "prescaled": ((2,), {"zero": {"reduce_scatter": False}, "prescale_gradients": True, **FP32_WIRE}, UNEVEN),
    "not_contiguous_fp32_wire": ((2,), {**FP32_WIRE, "zero": {"contiguous_gradients": False}}, UNEVEN),
    "reentrant": (ALL, {}, {"checkpointing": "reentrant", "frozen": [2]}),
    "non_reentrant": (ALL, {}, {"checkpointing": "non_reentrant", "frozen": [2]}),
    "frozen_tied_unused": (ALL, {}, {"frozen": [1], "tied": [4], "skipped": [3]}),
    "side_streams": (ALL, {}, {**UNEVEN, "streams": 3}),
    "saved_views": ((3,), {}, {"saves_view": True, "streams": 2}),
    "persistent_biases": ((3,), {"zero": {"stage3_param_persistence_threshold": WIDTH}}, {}),
    "leaf_modules": ((3,), {}, {"leaves": [2, 3]}),
    "granular": ((3,), {"zero": GRANULAR}, {}),
    "small_model": ((3,), {"zero": SMALL_MODEL}, {"checkpointing": "non_reentrant", "frozen": [2], "tied": [4]}),
    "low_ceilings": ((3,), {"zero": {"stage3_max_live_parameters": LAYER, "stage3_max_reuse_distance": 0}}, {}),
    "not_contiguous": (ALL, {"zero": {"contiguous_gradients": False}}, {**UNEVEN, "streams": 2}),
    "not_contiguous_fp32_sums": ((2,), {**FP32_SUMS, "zero": {"contiguous_gradients": False}}, UNEVEN),
    "reduce_to_owner": ((1, 2), {"zero": {"use_multi_rank_bucket_allreduce": False}}, {**UNEVEN, "streams": 2}),
    "muon": ((1, 2), {"optimizer": {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}}}, UNEVEN),
    "optimizer_offload": (ALL, {"zero": {"offload_optimizer": OFFLOAD}}, {**UNEVEN, "streams": 2}),
    "offload_unpinned": ((2,), {"zero": {"offload_optimizer": {"device": "cpu", "pin_memory": False}}}, UNEVEN),
    "offload_fp32_sums": ((1, 2), {**FP32_SUMS, "zero": {"offload_optimizer": OFFLOAD}}, UNEVEN),
    "offload_overflow": ((2,), {**FP16, "zero": {"offload_optimizer": OFFLOAD}}, {}),
    "parameter_offload": ((3,), {"zero": {"offload_param": OFFLOAD, "offload_optimizer": OFFLOAD}}, UNEVEN),
    "hpz": ((3,), {"zero": {"zero_hpz_partition_size": 2}}, UNEVEN),
    "no_overlap": (ALL, {"zero": {"overlap_comm": False}}, UNEVEN),
    "overlap_unset": ((1, 2), {"zero": {"overlap_comm": None}}, UNEVEN),
    "overlap_unset_offload": ((2,), {"zero": {"overlap_comm": None, "offload_optimizer": OFFLOAD}}, UNEVEN),
    "round_robin": ((2,), {"zero": {"overlap_comm": False, "round_robin_gradients": True}}, UNEVEN),
}

# name -> (stages, config changes, the reason that the log gives)
KEPT_STOCK = {
    "all_reduce_fetch": ((3,), {"zero": {"stage3_use_all_reduce_for_fetch_params": True}}, "all_reduce_for_fetch"),
    "all_reduce": ((3,), {"zero": {"reduce_scatter": False}}, "reduce_scatter=false"),
    "ring_switched_off": ((2,), {"overlay": {"reduce_ring": False}}, "zero_overlay.reduce_ring=false"),
    "release_switched_off": ((3,), {"overlay": {"event_release": False}}, "zero_overlay.event_release=false"),
}


def cases(table):
    return [(name, stage) for name, (stages, *_) in table.items() for stage in stages]


def variant(table, name, stage):
    _, changes, last = table[name]
    return make_config(stage, **changes), last


def steps_for(name):
    return 3 if name == "no_accumulation" or "overflow" in name else 2
