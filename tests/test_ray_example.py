import os
import subprocess
import sys

import bitlathe
import numpy as np
import pytest
from conftest import BUILD


def test_calibrating_on_ray_gives_the_single_process_result(tmp_path):
    random = np.random.default_rng(0)
    shards = [random.normal(i, 0.01 * 7**i, (50 + i, 300)).astype("f") for i in range(5)]
    paths = [tmp_path / f"shard-{i}.npy" for i in range(5)]
    for path, shard in zip(paths, shards, strict=True):
        np.save(path, shard)
    example = BUILD.parent.parent / "examples/calibrate_on_ray.py"
    output = tmp_path / "statistics.safetensors"
    environment = os.environ | {"PYTHONPATH": str(BUILD / "python")}
    subprocess.run([sys.executable, example, *paths, "-o", output], check=True, env=environment)

    found = bitlathe.load_statistics(output)["activations"]
    expected = bitlathe.CalibrationData(np.concatenate(shards))
    np.testing.assert_equal(found.histogram(), expected.histogram())
    assert (found.mean, found.std_dev) == pytest.approx((expected.mean, expected.std_dev))
    for method in ("minmax", "percentile:99.9", "entropy", "mse"):
        assert found.params(method, "uint8") == expected.params(method, "uint8")
