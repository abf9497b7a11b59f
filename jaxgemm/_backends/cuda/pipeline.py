"""The passes for a card that has kernels, in order. Most spare a pass over memory that XLA would make."""

import jax

from jaxgemm._backends.cuda import (
    barriers,
    caches,
    gates,
    norms,
    overwriting,
    residuals,
    segments,
    siblings,
    statistics,
    tails,
    views,
)
from jaxgemm._dispatch.registry import Passes
from jaxgemm._ir.graph import Graph
from jaxgemm._passes.loss import labels


def passes(graph: Graph) -> Passes:
    """None on a mesh but in `shard_map`, since XLA would gather a stack for a kernel that reads its slice."""
    shardings = (x.aval.sharding for x in graph.inputs if type(x.aval) is jax.core.ShapedArray)
    if graph.context.devices > 1 and not any(x.mesh.are_all_axes_manual for x in shardings):
        return Passes()
    before = (
        views.index_scans,
        caches.update_stacks_in_place,
        caches.attend_in_place,
        norms.move_norm_scales,
        labels.select_one_hot_rows,
        residuals.keep_one_residual,
        gates.split_gated_weights,
    )
    after = (
        statistics.fuse_statistics,
        views.store_parts,
        siblings.share_launches,
        overwriting.alias_buffers,
        tails.fuse_tails,
        norms.store_partial_norms,
        barriers.add_barriers,
        segments.cut_into_segments,
    )
    return Passes([views.find_slices], before, after)
