"""Keeps the module names that users' pickles hold importable, wherever their classes now live."""

import sys

from jaxgemm._core import layout, opencl_config

# As of commit 4e8b2c3. A parent's name is needed too, when a pickle is what first imports jaxgemm.
sys.modules.update(
    {
        "jaxgemm._layout": layout,
        "jaxgemm._primitive": layout,
        "jaxgemm._primitive.labels": layout,
        "jaxgemm._opencl": opencl_config,
        "jaxgemm._opencl.config": opencl_config,
    }
)
