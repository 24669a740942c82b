"""Hands the parts of a calibration to the machines of a Ray cluster."""

import warnings
from collections.abc import Callable, Sequence

from bitlathe import _core
from bitlathe._errors import Error


def ray_cluster(do_part: Callable[[str, int], None]) -> _core.Cluster:
    """`do_part(part, threads)` is called on the workers: one for each GPU, or else each machine."""
    try:
        import ray
    except ImportError:
        raise Error("ray=True needs Ray: pip install 'bitlathe[ray]'", "Unsupported") from None
    if not ray.is_initialized():
        try:
            ray.init("auto")
        except ConnectionError:
            message = "ray=True found no cluster; start one with `ray start --head`, or ray.init()"
            raise Error(message, "InvalidArgument") from None

    nodes = [
        n["Resources"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU", 0) >= 1
    ]
    gpus = any(node.get("GPU", 0) >= 1 for node in nodes)
    shares = [(node["CPU"], int(node.get("GPU", 0)) if gpus else 1) for node in nodes]
    # So that a part can go to any worker, it asks for no more cores than the smallest has.
    threads = max(1, int(min((cores / count for cores, count in shares if count), default=1)))

    def do_with_threads(part: str) -> None:
        do_part(part, threads)

    task = ray.remote(num_cpus=threads, num_gpus=int(gpus))(do_with_threads)

    def run(parts: Sequence[str]) -> None:
        pending = [task.remote(part) for part in parts]
        try:
            while pending:
                done, pending = ray.wait(pending, timeout=1)
                try:
                    ray.get(done)
                except ray.exceptions.RayTaskError as error:
                    raise error.cause from None
                except ray.exceptions.RayError as error:
                    # Ray has tried it on other workers already.
                    warnings.warn(f"a part was lost, and is done here: {error}", stacklevel=1)
                if ray.cluster_resources().get("GPU" if gpus else "CPU", 0) < 1:
                    warnings.warn("no worker is left, so the rest is done here", stacklevel=1)
                    return
        finally:
            for unfinished in pending:
                ray.cancel(unfinished, force=True)

    return _core.Cluster(max(1, sum(count for _, count in shares)), run)
