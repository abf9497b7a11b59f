"""Which steps go to the OpenCL device, and in which callback. Neither question knows what a step is."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

Step = TypeVar("Step", bound=Hashable)
_NEVER = 1 << 30  # SciPy's capacities are int32


class Link(NamedTuple):
    """A value, which is paid for once if it crosses, however many steps read it. None stands for the host."""

    producer: Hashable | None
    readers: Sequence[Hashable | None]
    price: float


def cheapest_cut(gains: Mapping[Step, float], links: Iterable[Link]) -> set[Step]:
    """The fewest steps whose gains on the device, less what crosses to and from them, are greatest.

    A gain may be infinite. Steps that have none stay on the host.
    """
    from scipy.sparse import csgraph, csr_array

    device, host = 0, 1
    numbers: dict[Hashable | None, int] = {step: number for number, step in enumerate(gains, 2)}
    edges = {(device, numbers[x]) if gain > 0 else (numbers[x], host): abs(gain) for x, gain in gains.items()}
    count = 2 + len(numbers)
    for link in links:
        producer, readers = numbers.get(link.producer, host), {numbers.get(x, host) for x in link.readers}
        if readers != {producer}:
            down, up, count = count, count + 1, count + 2
            edges |= {(producer, down): link.price, (up, producer): link.price}
            edges |= {edge: np.inf for reader in readers for edge in ((down, reader), (reader, up))}
    prices = np.array([*edges.values()])
    unit = prices[np.isfinite(prices)].sum() / (_NEVER // 2) or 1
    capacities = np.minimum(np.ceil(prices / unit), _NEVER).astype(np.int32)
    network = csr_array((capacities, np.array([*edges], np.int32).T), shape=(count, count))
    spare = network.astype(np.int64) - csgraph.maximum_flow(network, device, host).flow
    reached = set(csgraph.breadth_first_order(spare > 0, device, return_predecessors=False).tolist())
    return {step for step in gains if numbers[step] in reached}


def phases(
    sources: Mapping[Step, Sequence[Step]], on_device: set[Step], either: set[Step]
) -> dict[Step, int]:
    """The host works in even phases and the device in odd ones, each step as early as it can.

    So there are as few callbacks as the steps allow. Those in `either` get the latest phase of their sources.
    """
    found: dict[Step, int] = {}
    for step, own in sources.items():
        ready = max((found[x] for x in own), default=0)
        found[step] = ready + (step not in either and ready % 2 != (step in on_device))
    return found
