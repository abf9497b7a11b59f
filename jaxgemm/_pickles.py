"""Keeps the private module names that early pickles hold importable, wherever their classes now live.

Those pickles have no version, and hold each object's fields. Later ones name only `jaxgemm` itself.
"""

import sys

from jaxgemm._api import packed
from jaxgemm._core import layout, opencl_config

# A parent's name is needed too, when a pickle is what first imports jaxgemm.
_MOVED = {
    layout: ("_layout", "_primitive", "_primitive.labels", "_core.layout"),
    opencl_config: ("_opencl", "_opencl.config", "_core.opencl_config"),
    packed: ("_api.packed",),
}
sys.modules.update({f"jaxgemm.{name}": module for module, names in _MOVED.items() for name in names})
