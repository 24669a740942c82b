"""Calibrates on a Ray cluster of two workers on loopback: MODEL OUTPUT TEXT TOKENS [--kill]."""

import sys
import threading
import time
from pathlib import Path

import bitlathe
from calibrate_on_ray import local_settings


def kill_midway(ray, cluster, node, output, outcome):
    """Once a tensor is done, and while both workers are busy."""
    folder = Path(output).resolve().parent
    while not any(folder.glob(".*/*.note")) or ray.available_resources().get("CPU", 0) != 0:
        time.sleep(0.005)
    cluster.remove_node(node, allow_graceful=False)
    outcome.append("both workers had parts, and one was killed")


def main(model, output, text, tokens, kills=False):
    with local_settings() as settings:
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster(initialize_head=True, head_node_args=settings | {"num_cpus": 0})
        try:
            nodes = [cluster.add_node(**settings, num_cpus=1) for _ in range(2)]
            ray.init(cluster.address)
            outcome = []
            if kills:
                arguments = (ray, cluster, nodes[1], output, outcome)
                threading.Thread(target=kill_midway, args=arguments, daemon=True).start()
            bitlathe.quantize_file(model, output, calibration=text, tokens=int(tokens), ray=True)
            print(*outcome)
        finally:
            ray.shutdown()
            cluster.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
