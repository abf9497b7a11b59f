"""The stand-alone OpenCL source of a product, for a GPU that need not be present."""

from jaxgemm._backends.opencl.choice.defaults import default_config
from jaxgemm._backends.opencl.choice.rules import check_config, check_problem
from jaxgemm._backends.opencl.codegen.gemm import schedule_product
from jaxgemm._backends.opencl.description import describe_named
from jaxgemm._core.opencl_config import OpenCLConfig
from jaxgemm._core.problem import Product


def kernel_source(problem: Product, config: OpenCLConfig | None, gpu: str) -> str:
    """The GEMM kernel, without the kernels that pack its operands. It builds with no options."""
    device = describe_named(gpu)
    check_problem(problem, device)
    config = config or default_config(problem, device)
    check_config(problem, config, device)
    launch = schedule_product(problem, config, device).launches[-1]
    return (
        f"// {problem.dtype}, m={problem.m}, n={problem.n}, k={problem.k}, on Mali-{device.mali_model}\n"
        f"// {config}\n"
        f"// Work items {launch.grid}, rounded up to work-groups of {launch.group}\n\n{launch.source.text}"
    )
