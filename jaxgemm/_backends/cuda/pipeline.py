"""The passes for a card that has kernels, in order. Most spare a pass over memory that XLA would make."""

import jax

from jaxgemm._backends.cuda import (
    barriers,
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
from jaxgemm._passes import caches
from jaxgemm._passes.loss import labels

# These cut, flatten or index arrays along axes that a mesh may split.
_OF_WHOLE_ARRAYS = {
    caches.update_stacks_in_place,
    caches.attend_in_place,
    norms.move_norm_scales,
    gates.split_gated_weights,
    statistics.fuse_statistics,
    views.store_parts,
    tails.fuse_tails,
    norms.store_partial_norms,
}


def passes(graph: Graph) -> Passes:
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
    meshes = [x.aval.sharding.mesh for x in graph.inputs if type(x.aval) is jax.core.ShapedArray]
    is_whole = graph.context.devices == 1 or any(x.are_all_axes_manual for x in meshes)
    left_out = _OF_WHOLE_ARRAYS if any(x.explicit_axes for x in meshes) or not is_whole else set()
    if not is_whole:
        left_out = left_out | {segments.cut_into_segments}  # which would hold up collectives
    return Passes([views.find_slices], *([x for x in own if x not in left_out] for own in (before, after)))
