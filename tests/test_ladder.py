"""Several files from one run, their report and model card, and split files."""

import json
import shlex
import shutil
import xml.etree.ElementTree as ET
from itertools import pairwise

import bitlathe as package
import gguf
import llama_cpp
import numpy as np
import pytest
from generated import correlate, importance_for, shuffled_text, write_imatrix, write_llama_gguf
from markdown_it import MarkdownIt
from test_calibration_work import pieces_in, stopped_midway

RUNGS = {"IQ2_M": "--scheme=iq2_m", "Q4_K_M": "--scheme=q4_k", "Q4_K_S": "--scheme=Q4_k_s"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ladder")


@pytest.fixture(scope="module")
def model(folder):
    return write_llama_gguf(folder / "model.gguf", hidden=256, edit=correlate)


@pytest.fixture(scope="module")
def calibrated(folder):
    return ["--calibration", shuffled_text(folder / "text.txt"), "--tokens", 1024]


@pytest.mark.parametrize("kind", ["imatrix", "smoothed", "experts"])
def test_each_file_and_its_figures_are_those_of_a_run_of_its_own(
    bitlathe, model, calibrated, tmp_path, kind
):
    rungs, flags = dict(RUNGS), calibrated
    if kind == "imatrix":
        flags = ["--imatrix", write_imatrix(tmp_path / "i.gguf", importance_for(model))]
    elif kind == "smoothed":
        rungs, flags = (
            rungs | {"3bpw": "--size=3bpw", "600kB": "--size=600 kB"},
            [*flags, "--smooth"],
        )
    else:
        model = write_llama_gguf(tmp_path / "e.gguf", hidden=256, layers=1, experts=4)
    ladder = bitlathe(
        "quantize", model, "-o", tmp_path / "m-{scheme}.gguf", *rungs.values(), *flags
    )

    for (name, flag), row in zip(rungs.items(), ladder["files"], strict=True):
        path = tmp_path / f"m-{name}.gguf"
        alone = bitlathe("quantize", model, "-o", tmp_path / "alone.gguf", flag, *flags)
        assert path.read_bytes() == (tmp_path / "alone.gguf").read_bytes()
        assert row.pop("output") == str(path)
        row.pop("calibration_passes", None)
        assert row == {key: alone[key] for key in row}
        tensors = [it for it in ladder["tensors"] if it["file"] == str(path)]
        assert tensors == [{"file": str(path)} | it for it in alone["tensors"]]
    assert not list(tmp_path.glob(".*"))


def test_an_interrupted_ladder_goes_on_even_with_other_rungs(bitlathe, calibrated, tmp_path):
    model = write_llama_gguf(tmp_path / "deep.gguf", hidden=256, layers=8)
    words = ["quantize", model, "-o", tmp_path / "m-{scheme}.gguf", *calibrated, "--scheme=q6_k"]
    stopped = stopped_midway(
        bitlathe, [*words, "--scheme=iq2_m"], lambda: len(pieces_in(tmp_path)) > 30
    )
    stopped.kill()
    stopped.communicate()
    assert not list(tmp_path.glob("m-*"))
    assert bitlathe(*words, "--scheme=q8_0")["resumed_tensors"] > 0
    bitlathe("quantize", model, "-o", tmp_path / "alone.gguf", "--scheme=q6_k", *calibrated)
    assert (tmp_path / "m-Q6_K.gguf").read_bytes() == (tmp_path / "alone.gguf").read_bytes()


@pytest.mark.parametrize(
    ("output", "flags", "message"),
    [
        ("m.gguf", "--scheme=q8_0 --scheme=q6_k", "put {scheme} in the output's name"),
        ("{scheme}.gguf", "--scheme=q4_k --scheme=Q4_K_M", "Q4_K_M.gguf is asked for twice"),
        ("{scheme}.gguf", "--scheme=q8_0 --scheme=iq1_m", "give --calibration or --imatrix"),
        ("m.gguf", "--override=ffn_up=iq2_xxs", "give --calibration or --imatrix"),
        ("{scheme}.gguf", "--scheme=q8_0 --mmproj=Q8_0.gguf", "differ from the output"),
        ("{scheme}.npz", "--scheme=int8 --scheme=int4", "a second --scheme applies only to GGUF"),
        ("m.npz", "--split-size=1GB", "--split-size applies only to GGUF"),
        ("m.gguf", "--split-size=large", "--split-size"),
    ],
)
def test_mistakes_are_refused_before_any_file(bitlathe, model, tmp_path, output, flags, message):
    words = ["quantize", model, "-o", output, *flags.split()]
    assert message in bitlathe.fails(*words, status=2, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_ladder_that_cannot_fit_the_disk_says_so_first(bitlathe, tmp_path):
    """The model is a hole in a file, and each of its rungs alone would fit."""
    rows = int(shutil.disk_usage(tmp_path).free * 0.7) // 4096
    writer = gguf.GGUFWriter(tmp_path / "huge.gguf", "llama")
    writer.add_tensor_info("blk.0.ffn_up.weight", (rows, 4096), np.dtype("f2"), rows * 8192)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.fout[0].truncate(rows * 8192 + 4096)
    writer.close()
    words = ["quantize", "huge.gguf", "-o", "{scheme}.gguf", "--scheme=q8_0", "--scheme=q6_k"]
    assert "is free; make room" in bitlathe.fails(*words, cwd=tmp_path)
    assert len(bitlathe(*words, "--dry-run", cwd=tmp_path)["files"]) == 2
    (tmp_path / "huge.gguf").unlink()
    assert not list(tmp_path.iterdir())


def test_a_warning_names_its_file_unless_all_have_it(bitlathe, model, tmp_path):
    flags = ["--scheme=q4_0", "--scheme=f32", "--split-size=300kB", "--override=nothing=q8_0"]
    report = bitlathe("quantize", model, "-o", "{scheme}.gguf", *flags, cwd=tmp_path)
    assert [text.split()[0] for text in report["warnings"]] == [
        "the",
        f"{report['files'][1]['output']}:",
    ]


def rendered(card):
    """The cells of its table as a browser shows them, the chart's address, and the command."""
    page = MarkdownIt("commonmark").enable("table").render(card.read_text())
    root = ET.fromstring(f"<div>{page}</div>")
    assert {it.tag for it in root.iter()} <= set(
        ["div", "table", "thead", "tbody", "tr", "th", "td", "code", "p", "img", "pre"]
    )
    cells = [["".join(cell.itertext()) for cell in row] for row in root.iter("tr")]
    command = shlex.split(root.find("pre/code").text.replace("\\\n", ""))
    return cells, [it.get("src") for it in root.iter("img")], command


def test_the_card_has_the_figures_a_chart_and_a_command_that_makes_the_files(
    bitlathe, model, calibrated, tmp_path
):
    flags = ["--scheme=q4_0", "--size=3.5bpw", *calibrated, "--override", "attn_(k|v)=q8_0"]
    words = ["quantize", model, "-o", "it's-{scheme}.gguf", *flags, "--report", "my card.md"]
    files = bitlathe(*words, cwd=tmp_path)["files"]
    cells, images, command = rendered(tmp_path / "my card.md")
    assert cells[0] == ["file", "size", "bits per weight", "KL divergence", "same top token"]
    for row, file in zip(cells[1:], files, strict=True):
        assert row[0] == file["output"]
        assert row[3] == f"{file['kl_divergence']:.3g} ± {file['kl_standard_error']:.2g}"
    assert images == ["my%20card.svg"]
    chart = ET.parse(tmp_path / "my card.svg")
    assert {"Q4_0", "3.5bpw"} <= set(chart.getroot().itertext())

    (tmp_path / "again").mkdir()
    bitlathe(*command[1:], cwd=tmp_path / "again")
    for file in files:
        made = [(place / file["output"]).read_bytes() for place in (tmp_path, tmp_path / "again")]
        assert made[0] == made[1]


def test_compare_takes_anyones_files_and_names_stay_text(bitlathe, model, calibrated, tmp_path):
    names = ["a|b\\|`c`.gguf", "<img src=x>*[y](z)*&amp;.gguf", "```.gguf"]
    for name, preset in zip(names, ("q4_0", "q6_k", "q2_k"), strict=True):
        llama_cpp.quantize(model, tmp_path / name, preset)
    data = ["--data", calibrated[1], "--tokens", 512]
    report = bitlathe("compare", model, *names, *data, "--report", "t.md", cwd=tmp_path)
    for name, row in zip(names, report["files"], strict=True):
        alone = bitlathe("compare", model, name, *data, cwd=tmp_path)
        assert row == {key: alone[key] for key in row} and "kl_divergence" in row
    cells, _, command = rendered(tmp_path / "t.md")
    assert [row[0] for row in cells[1:]] == names == command[3:6]
    assert "<img src=x>*[y](z)*&amp;" in set(ET.parse(tmp_path / "t.svg").getroot().itertext())

    bitlathe("compare", model, *names, *data, "--report", "t.html", cwd=tmp_path)
    page = (tmp_path / "t.html").read_text()
    assert page.count("<circle") == 3 and "<img" not in page


def test_a_card_without_a_run_has_weight_errors_and_no_chart(bitlathe, model, tmp_path):
    bitlathe("quantize", model, "-o", "m.gguf", "--report", "card.md", cwd=tmp_path)
    cells, images, _ = rendered(tmp_path / "card.md")
    assert (cells[0][-1], len(cells), images) == ("weight error", 2, [])


def test_python_takes_lists(model, tmp_path):
    report = package.quantize_file(model, tmp_path / "{scheme}.gguf", ["q8_0", "tq2_0"])
    outputs = [row["output"] for row in report["files"]]
    assert [row["quantized"] for row in package.compare_files(model, *outputs)["files"]] == outputs
    assert json.dumps(report).count("TQ2_0.gguf") > 1


@pytest.mark.parametrize("size", [80_000, 150_000, 400_000])
def test_parts_keep_within_their_size_and_run_as_the_whole_does(bitlathe, tmp_path, size):
    model = write_llama_gguf(tmp_path / "m.gguf", hidden=256, alignment=64)
    bitlathe("quantize", model, "-o", tmp_path / "whole.gguf", "--scheme=q4_0", "--override=.=q4_0")
    flags = ["--scheme=q4_0", "--override=.=q4_0", f"--split-size={size}"]
    report = bitlathe("quantize", model, "-o", tmp_path / "q.gguf", *flags)
    parts = sorted(tmp_path.glob("q*"))
    assert [part.name for part in parts] == [
        f"q-{i + 1:05}-of-{report['parts']:05}.gguf" for i in range(report["parts"])
    ]
    sizes = [part.stat().st_size for part in parts]
    assert max(sizes) <= size < min(map(sum, pairwise(sizes)))
    assert (report["output"], report["output_bytes"]) == (str(parts[0]), sum(sizes))
    logits = [llama_cpp.logits(path, [1, 2, 3]) for path in (parts[0], tmp_path / "whole.gguf")]
    np.testing.assert_array_equal(*logits)


def test_a_model_within_the_split_size_is_one_file(bitlathe, model, tmp_path):
    report = bitlathe("quantize", model, "-o", tmp_path / "q.gguf", "--split-size=48GB")
    assert (report["parts"], list(tmp_path.iterdir())) == (1, [tmp_path / "q.gguf"])


def test_a_size_counts_the_parts_headers(bitlathe, model, calibrated, tmp_path):
    flags = ["--size=500kB", "--split-size=100kB", "--report", tmp_path / "r.html", *calibrated]
    report = bitlathe("quantize", model, "-o", tmp_path / "q.gguf", *flags)
    assert 480_000 < sum(part.stat().st_size for part in tmp_path.glob("q-*")) <= 500_000
    assert report["kl_divergence"] > 0
    llama_cpp.run("llama-gguf-split", "--merge", report["output"], tmp_path / "merged.gguf")
    assert bitlathe("compare", report["output"], tmp_path / "merged.gguf")["max_error"] == 0


def test_parts_never_replace_the_inputs(bitlathe, model, tmp_path):
    flags = ["--scheme=f16", "--split-size=1MB"]
    first = bitlathe("quantize", model, "-o", tmp_path / "q.gguf", *flags)["output"]
    again = ["quantize", first, "-o", tmp_path / "q.gguf", *flags]
    assert "is also an input" in bitlathe.fails(*again, status=2)
