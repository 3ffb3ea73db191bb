"""The members of DeepSpeed that each fix stands on, by file. Not every release has them all.

``name`` is a function whose work the fix replaces, repeats or counts on, so all of its code matters. ``name()`` is one
that it only wraps or calls, so its arguments do. ``.name`` must merely occur in the file.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

_COMMON = {
    "profiling/flops_profiler/profiler.py": ".start_profile",
    "runtime/config.py": "_initialize_params()",
    "runtime/engine.py": """
        _configure_zero_optimizer() _configure_distributed_model() DeepSpeedEngine.forward()
        DeepSpeedEngine.backward() .register_output_backward_hooks .register_hook .is_deepcompile_enabled .zenflow
        .basic_optimizer
    """,
    "runtime/utils.py": "register_output_backward_hooks register_hooks_on_outputs _make_backward_hook",
    "runtime/base_optimizer.py": """
        set_gradient_accumulation_boundary ZeROOptimizer.enter_backward ZeROOptimizer.run_grad_acc_post_hooks
        queue_post_backward_callback get_param_comm_dtype()
    """,
}

_BUDGET = "_backward_prologue() _take_model_step() empty_partition_cache() offload_states() destroy()"

_OWN = {
    "reduce_ring": {
        "runtime/engine.py": f"""
            {_BUDGET} _backward_post_hook() .inside_no_sync_ctxt .enable_backward_allreduce .autotp_size
        """,
        "runtime/zero/stage_1_and_2.py": """
            allreduce_bucket average_tensor gradient_reduction_w_predivide get_gradient_for_reduction
            initialize_gradient_partition setup_buckets backward_prologue process_gradients reduce_gradients
            reduce_independent_p_g_buckets_and_remove_grads reduce_ipg_grads independent_gradient_partition_epilogue
            finalize_gradient_accumulation_boundary _release_ipg_buffers copy_grads_in_partition
            async_accumulate_grad_in_cpu_via_gpu async_inplace_copy_grad_to_fp32_buffer_from_gpu
            _get_compact_grad_partition_slice get_grad_norm_direct has_overflow_partitioned_grads_serial
            backward() step() _optimizer_step() get_flat_partition()
            clear_grad_attribute() _clear_param_grad_only() _get_preflattened_grad_partition()
            _gradient_reduction_buffer_dtype() _use_compact_grad_partition_buffer() _wait_for_offload_copies()
            .gradient_average .use_separate_grad_accum ._grad_acc_hooks .all_gather_dp_groups
        """,
        "runtime/utils.py": "all_gather_dp_groups()",
        "utils/mixed_precision_linkage.py": ".get_full_hp_grad .set_full_hp_grad",
        "utils/timer.py": ".sync_current_stream .synchronized",
    },
    "event_release": {
        "runtime/engine.py": f"{_BUDGET} _forward_prologue() _forward_epilogue() .zero_allgather_sequential",
        "runtime/zero/stage3.py": """
            create_reduce_and_remove_grad_hooks reduce_independent_p_g_buckets_and_remove_grads
            __reduce_and_partition_ipg_grads __avg_scatter_grads partition_grads _setup_for_real_optimizer
            independent_gradient_partition_epilogue backward_epilogue _post_step get_grad_norm_direct
            _prepare_fp32_grad_for_sub_group
            overlapping_partition_gradients_reduce_epilogue() _pre_step() zero_grad offload_states()
            checkpoint_event_epilogue() set_fp32_grad_for_param() update_fp32_grad_for_param_vectorized()
            get_fp32_grad_for_param() get_local_fp32_grad_for_param() set_local_grad_for_param()
            set_full_hp_param() _grad_accumulation_dtype() .should_refresh_expected_hook_count .enable_sanity_checks
        """,
        "runtime/zero/parameter_offload.py": """
            __getitem__ setup_zero_stage3_hooks _register_deepspeed_module _register_hooks_recursively
            pre_sub_module_forward_function post_sub_module_forward_function pre_sub_module_backward_function
            post_sub_module_backward_function partition_all_parameters destroy() ._prefetch_bucket_sz
            ._max_reuse_distance_in_numel ._max_available_parameters_in_numel
        """,
        "runtime/zero/partitioned_param_coordinator.py": """
            reset_step() release_and_reset_all release_backward_leftovers()
            wait_for_external_allgather_dependencies()
        """,
        "runtime/zero/partition_parameters.py": """
            _convert_to_deepspeed_param _partition_param free_param get_allgather_dtype
            GatheredParameters.__enter__ GatheredParameters.__exit__ _all_gather() register_external_parameter()
        """,
        "runtime/zero/linear.py": "LinearFunctionForZeroStage3.forward LinearFunctionForZeroStage3.backward",
    },
    "offload_update": {
        "ops/csrc/includes/cpu_adam.h": ".increase",  # a word that came with its present way of counting steps
        "ops/adam/cpu_adam.py": "step DeepSpeedCPUAdam.__init__() .optimizer_id .create_adam .destroy_adam",
        "runtime/zero/stage_1_and_2.py": """
            step _optimizer_step unscale_and_clip_grads reset_cpu_buffers initialize_optimizer_states
            _get_offload_gradient_dict _get_cpu_offload_accumulator_slice get_bit16_param_group
            _lazy_init_hp_params_optimizer_state has_overflow set_norm_for_param_grad_in_gpu
            update_offload_overflow_tracker_for_param_grad offload_states()
            async_inplace_copy_grad_to_fp32_buffer_from_gpu
        """,
        "runtime/zero/stage3.py": """
            step _optimizer_step unscale_and_clip_grads _reassign_or_swap_out_partitioned_parameters
            _grad_scale_for_cpu_adam _can_copy_back_from_cpu_adam() _setup_for_real_optimizer
            partition_grads _offload_grad_partition_at_boundary _rigid_state_dict() .FP32_FLAT_GROUPS
            get_fp32_grad_partitions() get_fp32_grad_for_param() set_fp32_grad_for_param()
            get_local_fp32_grad_for_param() set_local_grad_for_param() update_fp32_grad_for_param_vectorized()
        """,
        "utils/tensor_fragment.py": "get_full_hp_grad set_full_hp_grad get_lp_grad_fragment",
    },
    "free_on_delete": {
        "runtime/engine.py": """
            __del__ destroy _configure_optimizer() _backward_prologue() _zero3_consolidated_16bit_state_dict()
            _replace_module_consolidated_state_dict()
        """,
        "runtime/zero/stage_1_and_2.py": "destroy ._grad_acc_hooks",
        "runtime/zero/stage3.py": "destroy ._grad_acc_hooks",
        "runtime/zero/parameter_offload.py": """
            _register_deepspeed_module _register_hooks_recursively setup_zero_stage3_hooks destroy .FWD_MODULE_STACK
        """,
        "runtime/zero/partitioned_param_coordinator.py": "__params_to_release",
        "runtime/pipe/module.py": ".new_group",
        "runtime/pipe/topology.py": ".new_group",
        "utils/debug.py": "debug_extract_module_and_param_names",
        "utils/nvtx.py": "instrument_w_nvtx",
    },
}


class Member(NamedTuple):
    """A function or a name in one of DeepSpeed's files."""

    file: str
    entry: str

    @property
    def name(self) -> str:
        return self.entry.removeprefix(".").removesuffix("()")

    @property
    def part(self) -> Literal["name", "signature", "body"]:
        return "name" if self.entry.startswith(".") else "signature" if self.entry.endswith("()") else "body"

    @property
    def key(self) -> str:
        return f"{self.file} {self.entry}"

    def __str__(self) -> str:
        return f"{self.name} in {self.file}"


def members_of(table: Mapping[str, str]) -> list[Member]:
    return [Member(file, entry) for file, entries in table.items() for entry in entries.split()]


COMMON = members_of(_COMMON)
"""Every fix stands on these. They tell the releases apart for each adapter that several fixes share."""

FOOTING = {fix: COMMON + members_of(own) for fix, own in _OWN.items()}
