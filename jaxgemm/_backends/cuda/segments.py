"""Cuts a long step into several CUDA graphs, so that the card starts while the host still prepares the rest.

XLA records a step as one graph, and updates all its nodes before it launches the first. It runs a loop from
the host, without waiting for the card, so an empty one ends a graph.
"""

from jaxgemm._ir.graph import Graph
from jaxgemm._passes.calls import Launch

_FLOPS = 4e11  # of our kernels, for each cut: so it costs about 1% if the host runs ahead anyway
_LAUNCHES, _MOST_CUTS = 8, 7  # of ours for each cut, and cuts in all
_GROWTH = 1.4  # later segments are longer, since the card has work by then


def cut_into_segments(graph: Graph) -> Graph:
    """Not a loop's body, whose graph is only launched again."""
    launches = [
        x.composite for x in graph.nodes if isinstance(x.composite, Launch) and not x.composite.barrier_after
    ]
    flops = sum(call.problem.flops for x in launches for call in x.calls if call.problem)
    cuts = (
        min(int(flops / _FLOPS), len(launches) // _LAUNCHES, _MOST_CUTS) if graph.scope.marks_results else 0
    )
    for cut in range(1, cuts + 1):
        launches[int(len(launches) * (cut / (cuts + 1)) ** _GROWTH)].ends_segment = True
    return graph
