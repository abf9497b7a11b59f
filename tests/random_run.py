"""A long, seeded run of random problems on a real device. Run it after any change to a kernel.

    python tests/random_run.py --cases 2000           # on the Pallas kernels of JAX's default device
    python tests/random_run.py --first 1234 --cases 1 # one case again

Workers compile side by side. This process never touches the device, so it can name a case that hangs.
"""

import argparse
import collections
import itertools
import multiprocessing
import os
import random
import sys
import time
from multiprocessing.connection import wait


def draw_attention_case(backend, seed, index, largest):
    import attention_problems
    import problems

    draw = random.Random(f"{seed} {index}")
    while not problems.runs_on(backend, problem := attention_problems.draw_attention(draw, largest // 4)):
        pass
    return problem, draw.choice([*backend.candidates(problem)]) if draw.random() < 0.5 else None


def draw_case(backend, seed, index, largest, quantized=False, grouped=False, gated=False):
    """The default config, or else one that the tuner might try."""
    import problems

    draw = random.Random(f"{seed} {index}")
    if not (quantized or grouped or gated) and draw.random() < 0.05:
        return problems.draw_move(draw, largest), None
    kinds = {problems.draw_grouped: grouped, problems.draw_quantized: quantized, problems.draw_gated: gated}
    kind = next(filter(kinds.get, kinds), problems.draw_product)
    problem = kind(draw, largest)
    while any(kinds.values()) and not problems.runs_on(backend, problem):
        problem = kind(draw, largest)
    candidates = list(itertools.islice(backend.candidates(problem), 40))
    return problem, draw.choice(candidates) if candidates and draw.random() < 0.6 else None


def work(pipe, args):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    import attention_problems
    import problems

    from jaxgemm._core.target import Target
    from jaxgemm._dispatch.registry import open_backend

    backend = open_backend(args.backend)
    if args.as_ampere:
        from jax.experimental.mosaic.gpu import utils

        utils._infer_arch = lambda: (8, 0)
        backend = open_backend(args.backend, Target("cuda", "NVIDIA A10", 72))
        args.quantized, args.gated, args.attention = 100, 0, 0
    pipe.send(("ready", backend.device))
    for index in iter(pipe.recv, None):
        kinds = index % 100 < args.quantized, backend.takes_groups and index % 100 >= 100 - args.grouped
        is_gated = args.backend == "pallas" and index % 100 < args.quantized + args.gated
        if is_attention := args.backend == "pallas" and index * 37 % 100 < args.attention:
            problem, config = draw_attention_case(backend, args.seed, index, args.largest)
        else:
            problem, config = draw_case(backend, args.seed, index, args.largest, *kinds, is_gated)
        kernel, config = backend.choose(problem, config)
        pipe.send(
            ("started", (kernel, f"{getattr(problem, 'summary', problem)} {problem.arguments[2:]} {config}"))
        )
        try:
            check = attention_problems.check_attention if is_attention else problems.check
            check(backend, problem, config, seed=index)
            pipe.send(("ready", None))
        except Exception as error:
            pipe.send(("failed", f"{type(error).__name__}: {error}"[:1000]))
            if not isinstance(error, AssertionError):
                return  # a fault on the device spoils the whole process
            pipe.send(("ready", None))


class Worker:
    def __init__(self, args, target):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=target, args=(theirs, args), daemon=True)
        self.process.start()
        theirs.close()
        self.index, self.case, self.heard = None, "", time.monotonic()


def supervise(args, target=work):
    """Returns the failures."""
    todo = collections.deque(range(args.first, args.first + args.cases))
    workers = [Worker(args, target) for _ in range(min(args.jobs, args.cases))]
    failures, kernels, start = [], collections.Counter(), time.monotonic()

    def fail(worker, why):
        failures.append(f"case {worker.index} of seed {args.seed} {why}: {worker.case}")
        print(failures[-1], flush=True)
        worker.index = None

    def replace(worker, why):
        worker.process.kill()
        workers.remove(worker)
        if not worker.case:
            raise SystemExit(f"A worker {why} before its first case.")
        if worker.index is not None:
            fail(worker, why)
        workers.extend([Worker(args, target)] if todo else [])

    while workers:
        ready = wait([worker.pipe for worker in workers], timeout=0.5)
        for worker in list(workers):
            if worker.pipe not in ready:
                if time.monotonic() - worker.heard > (args.patience if worker.case else 120):
                    replace(worker, "hangs")
                continue
            try:
                event, detail = worker.pipe.recv()
            except EOFError:
                replace(worker, "crashes")
                continue
            worker.heard = time.monotonic()
            if event == "started":
                kernels[detail[0]] += 1
                worker.case = detail[1]
                if kernels.total() % 100 == 0:
                    print(f"at case {worker.index} after {time.monotonic() - start:.0f} s", flush=True)
            elif event == "failed":
                fail(worker, f"fails with {detail}")
            else:
                worker.index = todo.popleft() if todo else None
                worker.pipe.send(worker.index)
                if worker.index is None:
                    workers.remove(worker)
    print(
        f"{kernels.total()} cases in {time.monotonic() - start:.0f} s, {len(failures)} failed", dict(kernels)
    )
    return failures


def parse(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", default="pallas", choices=("pallas", "opencl"))
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--largest", type=int, default=4000, help="of m, n and k")
    parser.add_argument("--quantized", type=int, default=30, help="cases in each hundred")
    parser.add_argument("--grouped", type=int, default=20, help="the same, if the backend has such kernels")
    parser.add_argument("--gated", type=int, default=10, help="the same, for Pallas")
    parser.add_argument("--attention", type=int, default=15, help="the same, in the place of any kind")
    parser.add_argument("--as-ampere", action="store_true", help="run the kernel as an A10 would get it")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--patience", type=float, default=60, help="seconds after which a case hangs")
    return parser.parse_args(argv)


if __name__ == "__main__":
    sys.exit(bool(supervise(parse())))
