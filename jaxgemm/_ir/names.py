"""The primitives that passes look for, by name and by kind."""

from jaxgemm._core.program import OPERATIONS
from jaxgemm._jax.internals import nibbles_p

SCOPE, RESULT, CONSTANTS = "jaxgemm_scope", "jaxgemm_result", "jaxgemm_constants"
WINDOWS, ITERATION = "jaxgemm_windows", "jaxgemm_iteration"
CAST, RAGGED_DOT, CONVOLUTION = "convert_element_type", "ragged_dot_general", "conv_general_dilated"
ATTENTION, KEEPING = "jaxgemm_attention", "jaxgemm_keeping"
LOSS = "jaxgemm_loss: "  # starts the name of the scope around a loss's products, for profiles and `explain`
BARRIER, STATISTICS, LOOK_UP = "optimization_barrier", "jaxgemm_statistics", "jaxgemm_look_up"

OWN_PRODUCTS = frozenset({"jaxgemm_gemm", "jaxgemm_grouped"})
PRODUCTS = OWN_PRODUCTS | {"dot_general", RAGGED_DOT}
IDENTITIES = frozenset({"copy", "stop_gradient", "name", "pvary"})
PLACEMENTS = frozenset({"reshard", "sharding_constraint"})
RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})  # left only while JAX may still differentiate
POWERS = frozenset({"exp", "exp2"})
UPDATES = frozenset({"dynamic_update_slice", "scatter"})  # which XLA makes in place
RESHAPES = frozenset({"broadcast_in_dim", "reshape", "squeeze"})
MOVES = RESHAPES | {"transpose", "slice", "rev", "pad", "concatenate", "split", "stack", "unstack", "tile"}
BITCASTS = frozenset({"bitcast_convert_type", nibbles_p.name})
ELEMENTWISE = frozenset(OPERATIONS).difference({"select"}) | {
    *("add_any", "clamp", CAST, "integer_pow", "is_finite", "one_minus_square"),
    *("reduce_precision", "select_n", "sign", "square", "xor"),
}
# Each with the step of a `Program` that it folds by.
REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "max",
    "reduce_and": "min",
}
