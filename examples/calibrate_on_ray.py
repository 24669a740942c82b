"""Calibrates on data too large for one machine: each Ray task reads a shard, and results merge.

python calibrate_on_ray.py shard-*.npy -o statistics.safetensors [--address auto]
"""

import argparse
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import bitlathe
import numpy as np


def calibrate_shard(path: Path) -> bitlathe.CalibrationData:
    # Ray gives a task one core, and a mapped file is read without a copy.
    bitlathe.set_num_threads(1)
    return bitlathe.CalibrationData(np.load(path, mmap_mode="r"))


def calibrate(shards: list[Path]) -> bitlathe.CalibrationData:
    import ray

    task = ray.remote(calibrate_shard)
    total = bitlathe.CalibrationData()
    # Merging in the shards' order makes even the mean's last digit the same on every run.
    for result in [task.remote(path.resolve()) for path in shards]:
        total.merge(ray.get(result))
    return total


@contextmanager
def local_settings() -> Iterator[dict[str, Any]]:
    """For a node on loopback that contacts nothing else. Ray must not have been imported yet."""
    with tempfile.TemporaryDirectory() as home:
        # Without this file, Ray asks cloud metadata services where it runs, even with usage
        # statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(
            HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
        )
        import ray

        # A count that is given is not probed for.
        accelerators = ray._private.accelerators.get_all_accelerator_resource_names()
        yield {
            "num_gpus": 0,
            "resources": {name: 0 for name in accelerators if name != "GPU"},
            "include_dashboard": False,
            "object_store_memory": 100_000_000,
        }


@contextmanager
def ray_session(address: str | None) -> Iterator[None]:
    """Joins a cluster, or starts one on this machine."""
    with ExitStack() as stack:
        settings = {} if address else stack.enter_context(local_settings())
        import ray

        ray.init(address or "local", **settings)
        try:
            yield
        finally:
            ray.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", nargs="+", type=Path, help=".npy files that every node can read")
    parser.add_argument("-o", "--output", required=True)
    parser.add_argument("--address", help="a Ray cluster; the default is one on this machine")
    arguments = parser.parse_args()
    with ray_session(arguments.address):
        total = calibrate(arguments.shards)
    bitlathe.save_statistics(arguments.output, {"activations": total})
    print(f"{total.num_samples} values; least-squares range for int8: {total.range('mse')}")


if __name__ == "__main__":
    main()
