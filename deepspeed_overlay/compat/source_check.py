"""Finds out whether a build of DeepSpeed has changed the functions that a fix leans on, as a fork may have."""

import ast
import functools
import hashlib
import importlib.util
import sys
from pathlib import Path

from .tested import DIGESTS

# Fix -> file under deepspeed/runtime -> the functions of these names, in any class. Not every release has them all.
RELIED_ON = {
    "reduce_ring": {
        "zero/stage_1_and_2.py": """
            _fill_param_grad_accum_attribute _get_compact_grad_partition_slice _release_ipg_buffers allreduce_bucket
            async_accumulate_grad_in_cpu_via_gpu async_inplace_copy_grad_to_fp32_buffer_from_gpu average_tensor
            copy_grads_in_partition finalize_gradient_accumulation_boundary get_gradient_for_reduction
            gradient_reduction_w_predivide independent_gradient_partition_epilogue initialize_gradient_partition
            process_gradients reduce_gradients reduce_independent_p_g_buckets_and_remove_grads reduce_ipg_grads
            setup_buckets get_grad_norm_direct has_overflow_partitioned_grads_serial
        """,
    },
    "event_release": {
        "zero/stage3.py": """
            __add_grad_to_ipg_bucket __avg_scatter_grads __reduce_and_partition_ipg_grads _post_step backward_epilogue
            create_reduce_and_remove_grad_hooks independent_gradient_partition_epilogue partition_grads
            reduce_independent_p_g_buckets_and_remove_grads _setup_for_real_optimizer
        """,
        "zero/parameter_offload.py": """
            __getitem__ _register_deepspeed_module post_sub_module_backward_function post_sub_module_forward_function
            pre_sub_module_backward_function pre_sub_module_forward_function setup_zero_stage3_hooks
        """,
        "zero/partitioned_param_coordinator.py": """
            fetch_sub_module release_and_reset_all release_backward_leftovers release_sub_module reset_step
        """,
        "zero/partition_parameters.py": "_convert_to_deepspeed_param _partition_param free_param get_allgather_dtype",
        "zero/linear.py": "backward forward",
    },
    "free_on_delete": {
        "engine.py": "__del__ destroy",
        "zero/stage_1_and_2.py": "create_gradient_handling_hooks destroy",
        "zero/stage3.py": "create_reduce_and_remove_grad_hooks destroy",
        "zero/parameter_offload.py": "_register_deepspeed_module destroy",
    },
}


def digests(fix: str, package: Path) -> dict[str, str]:
    """A digest of each function that ``fix`` leans on, blind to blank lines and to lines of comment."""
    return {
        f"{name} in {file}": hashlib.sha256(_functions(package / "runtime" / file).get(name, b"")).hexdigest()[:6]
        for file, names in RELIED_ON[fix].items()
        for name in names.split()
    }


def changed_function(fix: str) -> str | None:
    """Something that ``fix`` leans on, and that this build of a supported release has changed."""
    return first_change(fix, DIGESTS[sys.modules["deepspeed"].__version__.partition("+")[0]][fix])


def first_change(fix: str, expected: str) -> str | None:
    """The first function of the installed DeepSpeed that lacks its digest from ``expected``."""
    spec = importlib.util.find_spec("deepspeed")
    found = digests(fix, Path(str(spec and spec.origin)).parent)
    pairs = zip(found.items(), expected.split(), strict=True)
    return next((place for (place, digest), tested in pairs if digest != tested), None)


@functools.cache
def _functions(path: Path) -> dict[str, bytes]:
    try:
        source = path.read_bytes()
    except OSError:
        return {}
    lines = source.splitlines()
    functions: dict[str, bytes] = {}
    for top in ast.parse(source).body:
        for node in top.body if isinstance(top, ast.ClassDef) else [top]:
            if isinstance(node, ast.FunctionDef):
                own = lines[(node.decorator_list[0] if node.decorator_list else node).lineno - 1 : node.end_lineno]
                code = [line.rstrip() for line in own if line.strip() and not line.lstrip().startswith(b"#")]
                functions[node.name] = functions.get(node.name, b"") + b"\n".join(code)
    return functions
