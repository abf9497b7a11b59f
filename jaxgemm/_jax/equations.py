"""Which of JAX's equations jaxgemm understands. All others stay on XLA as they were written."""

from typing import Any

from jaxgemm._jax.internals import is_offloaded

# The parameters that the rewrites read, or that cannot change a step's meaning.
_KNOWN = {
    "argmax": "axes index_dtype",
    "bitcast_convert_type": "new_dtype",
    "broadcast_in_dim": "shape broadcast_dimensions sharding",
    "concatenate": "dimension",
    "cond": "branches branches_platforms",
    "conv_general_dilated": "window_strides padding lhs_dilation rhs_dilation dimension_numbers precision "
    "feature_group_count batch_group_count preferred_element_type out_sharding",
    "convert_element_type": "new_dtype weak_type sharding",
    "custom_linear_solve": "const_lengths jaxprs",
    "dot_general": "dimension_numbers precision preferred_element_type out_sharding",
    "dynamic_slice": "slice_sizes",
    "gather": "dimension_numbers slice_sizes unique_indices indices_are_sorted mode fill_value out_sharding",
    "integer_pow": "y",
    "iota": "dtype shape dimension sharding",
    "jit": "jaxpr in_shardings out_shardings in_layouts out_layouts donated_invars ctx_mesh name keep_unused "
    "inline",
    "name": "name",
    "pad": "padding_config",
    "pvary": "axes",
    "ragged_dot_general": "ragged_dot_dimension_numbers precision preferred_element_type out_sharding",
    "reduce_precision": "exponent_bits mantissa_bits",
    "remat2": "jaxpr prevent_cse differentiated policy",
    "reshape": "new_sizes dimensions sharding",
    "round": "rounding_method",
    "scan": "jaxpr length reverse unroll num_consts num_carry ft_in ft_out",
    "shard_map": "jaxpr mesh in_specs out_specs check_vma newly_manual_axes",
    "slice": "start_indices limit_indices strides",
    "split": "sizes axis",
    "tile": "reps",
    "transpose": "permutation",
    "while": "cond_nconsts cond_jaxpr body_nconsts body_jaxpr",
    **dict.fromkeys(
        ("scatter", "scatter-add"),
        "update_jaxpr dimension_numbers indices_are_sorted unique_indices mode out_sharding",
    ),
    **dict.fromkeys(("psum", "psum_invariant", "pmax", "pmin"), "axes axis_index_groups"),
    **dict.fromkeys(("rev", "squeeze"), "dimensions"),
    **dict.fromkeys(("stack", "unstack"), "axis"),
    **dict.fromkeys((f"reduce_{x}" for x in ("sum", "max", "min", "or", "and")), "axes out_sharding"),
    **dict.fromkeys(
        (f"reduce_window_{x}" for x in ("sum", "max", "min")),
        "window_dimensions window_strides padding base_dilation window_dilation",
    ),
}
_PARAMETERS = {name: frozenset(text.split()) for name, text in _KNOWN.items()}
# Their other parameters serve transformations, and none follows a rewrite. No pass looks for the last two.
_ANY_PARAMETERS = "custom_jvp_call", "custom_vjp_call", "closed_call", "eval_jaxpr", "reshard", "pallas_call"


def name_of(eqn: Any) -> str:
    """Its primitive's name. If anything about it is not understood, a phrase that no pattern matches."""
    name = eqn.primitive.name
    if is_offloaded(eqn.ctx):
        return f"{name} under compute_on"
    if eqn.ctx.xla_metadata:
        return f"{name} with XLA metadata"
    if name in _ANY_PARAMETERS or name.startswith("jaxgemm_"):
        return name
    unknown = (x for x in eqn.params.keys() - _PARAMETERS.get(name, ()) if _is_given(eqn.params[x]))
    return f"{name} with {parameter}" if (parameter := min(unknown, default=None)) else name


def _is_given(value: Any) -> bool:
    return value is not None and value is not False and not (isinstance(value, tuple) and not value)
