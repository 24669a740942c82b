"""The files in dist/, each outside the checkout. `./dev dist` builds them and runs this."""

import shutil
import sys
import tarfile

import numpy as np
import onnx_models
import pytest
from clean_install import CleanCommand, CleanInstall
from conftest import BUILD
from generated import correlate, shuffled_text, write_llama_gguf
from test_docs import (  # noqa: F401
    test_the_guide_for_llama_cpp,
    test_the_guide_for_pytorch_and_onnx,
    test_the_guide_for_vllm,
)
from test_wheel import (  # noqa: F401
    test_it_fits_a_size_and_loses_as_little_as_the_checkout,
    test_it_needs_no_library_but_the_c_runtime,
    test_it_quantizes_an_onnx_model,
    test_the_command_and_the_module_do_the_main_job,
    test_the_libraries_come_with_their_licences,
    test_what_is_missing_says_how_to_get_it,
)

DIST = BUILD.parent.parent / "dist"


def wheel_for(version):
    (wheel,) = DIST.glob(f"*-cp{version.replace('.', '')}-*manylinux_2_28*.whl")
    assert wheel.stat().st_size < 60e6
    return wheel


@pytest.fixture(scope="module", params=["3.10", "3.11", "3.12"])
def installed(request, tmp_path_factory):
    python = BUILD.parent / "dist" / f"python{request.param}" / "bin/python"
    return CleanInstall(tmp_path_factory.mktemp("env"), wheel_for(request.param), python)


@pytest.fixture(scope="module")
def with_extras(tmp_path_factory):
    folder = tmp_path_factory.mktemp("all")
    yield CleanInstall(folder, f"{wheel_for('3.12')}[all]", sys.executable)
    # PyTorch takes gigabytes.
    shutil.rmtree(folder)


@pytest.fixture
def product(with_extras):
    return with_extras.bitlathe, with_extras.interpreter


@pytest.fixture
def calibrate(tmp_path):
    model = write_llama_gguf(tmp_path / "m.gguf", hidden=256, edit=correlate)
    text = shuffled_text(tmp_path / "text.txt")
    return "quantize", model, "-o", tmp_path / "q.gguf", "--calibration", text, "--tokens=1024"


@pytest.mark.parametrize("first", ["torch", "onnxruntime, onnx", "ray"])
def test_it_shares_a_process_with_the_extras(with_extras, calibrate, tmp_path, first):
    call = "bitlathe.quantize_file('m.gguf', 'q.gguf', calibration='text.txt', tokens=1024)"
    job = f"print({call}['kl_divergence'])"
    results = {
        with_extras.python(script, tmp_path)
        for script in (
            f"import {first}, bitlathe; {job}",
            f"import bitlathe; {job}; import {first}",
        )
    }
    assert [float(it) for it in results] == [with_extras.bitlathe(*calibrate)["kl_divergence"]]


def test_a_vulkan_device_loses_as_little_as_the_cpu(with_extras, calibrate):
    """It needs a driver, such as Debian's mesa-vulkan-drivers, which has one for the CPU."""
    # Unless it is named, ggml passes over a device that is no GPU.
    named = {"GGML_VK_VISIBLE_DEVICES": "0"}
    here = with_extras.bitlathe(*calibrate, "--device=cpu")
    there = with_extras.bitlathe(*calibrate, "--device=Vulkan0", env=named)
    assert there["kl_divergence"] == pytest.approx(here["kl_divergence"], rel=0.2)


def test_the_archive_runs_wherever_it_is_put(bitlathe, calibrate, tmp_path):
    (archive,) = DIST.glob("*-linux-*.tar.gz")
    with tarfile.open(archive) as members:
        members.extractall(tmp_path / "a folder", filter="data")
    (program,) = tmp_path.glob("a folder/*/bitlathe")
    (tmp_path / "link").symlink_to(program)
    command = CleanCommand(tmp_path / "link")
    expected = bitlathe(*calibrate)["kl_divergence"]
    assert command(*calibrate)["kl_divergence"] == pytest.approx(expected, rel=0.2)
    source = onnx_models.residual_network(tmp_path / "m.onnx")
    np.savez(tmp_path / "samples.npz", image=onnx_models.images(32))
    flags = ("-o", tmp_path / "q.onnx", "--calibration", tmp_path / "samples.npz")
    assert command("quantize", source, *flags)["output_error"] < 0.02
