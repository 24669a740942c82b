"""The page of --report says what the JSON says, in a real browser, and its advice holds."""

import shlex

import browser
import numpy as np
import onnx_models
import pytest
from generated import TEXT, write_llama_gguf
from onnx_models import Builder, value
from safetensors.numpy import save_file

MARKUP = "</td></script></svg><img src=x onerror=alert(1)>\"'&amp;\x1b[2J"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def add_outliers(arrays):
        arrays["blk.1.attn_q.weight"][:, ::32] *= 5

    path = tmp_path_factory.mktemp("model") / "model.gguf"
    return write_llama_gguf(path, layers=3, hidden=288, edit=add_outliers)


@pytest.fixture
def page(tmp_path):
    return tmp_path / "page.html"


def advice(page):
    """The flag that the page offers first, as a shell would read it."""
    return shlex.split(browser.evaluate(page, 'return texts("#answers .flag")[0]'))


def test_the_page_answers_the_four_questions(bitlathe, model, page):
    report = bitlathe("quantize", model, "-o", page.with_name("q.gguf"), "--report", page)
    seen = browser.evaluate(
        page,
        """return {answers: texts("#answers strong"), bars: texts("#layers rect.size title"),
            heights: all("#layers rect.loss").map(bar => bar.getBoundingClientRect().height),
            histograms: texts("#histograms code"), limits: all("#histograms .limit").length,
            rows: all("#tensors tbody tr").length, fallbacks: texts("#fallbacks tbody td"),
            fetched: performance.getEntriesByType("resource").length,
            links: all("[src], [href]").length}""",
    )
    assert seen["answers"][0] == f"{report['compression']:.2f}×"  # noqa: RUF001
    assert float(seen["answers"][1][:-1]) == pytest.approx(100 * report["relative_rmse"], abs=0.01)
    layers = [layer["name"] for layer in report["layers"]]
    assert {"blk.0", "blk.1", "blk.2"} < set(layers)
    assert [title.split(":")[0] for title in seen["bars"]] == layers
    errors = np.array([layer["relative_rmse"] for layer in report["layers"]])
    heights = np.array(seen["heights"])
    np.testing.assert_allclose(heights / heights.max(), errors / errors.max(), atol=0.01)
    assert seen["histograms"][0] == "blk.1.attn_q.weight" == report["worst"][0]["name"]
    assert seen["limits"] == len(report["histograms"]) > 1
    assert seen["rows"] == len(report["tensors"])
    assert {row["reason"] for row in report["fallbacks"]} < set(seen["fallbacks"])
    assert report["fallbacks"] and seen["fetched"] == seen["links"] == 0


def test_the_table_sorts_by_value_in_both_directions(bitlathe, model, page):
    report = bitlathe("quantize", model, "-o", page.with_name("q.gguf"), "--report", page)
    orders = browser.evaluate(
        page,
        """const heads = all("#tensors th button");
        return ["size", "size", "tensor"].map(label => {
            heads.find(head => head.textContent === label).click();
            return texts("#tensors tbody td:first-child");
        })""",
    )
    sizes = {tensor["name"]: tensor["bytes"] for tensor in report["tensors"]}
    assert [sizes[name] for name in orders[0]] == sorted(sizes.values(), reverse=True)
    assert [sizes[name] for name in orders[1]] == sorted(sizes.values())
    assert orders[2][0].startswith("blk.0") and orders[2][-1] == "token_embd.weight"


def test_a_narrow_window_needs_no_scrolling_sideways(bitlathe, model, page):
    bitlathe("quantize", model, "-o", page.with_name("q.gguf"), "--report", page)
    script = "return document.documentElement.scrollWidth - innerWidth"
    assert browser.evaluate(page, script, width=500) <= 0


def test_the_advice_costs_and_gains_what_it_says(bitlathe, model, page):
    def loss(report):
        return sum((tensor["relative_rmse"] or 0) ** 2 for tensor in report["tensors"])

    job = ("quantize", model, "-o", page.with_name("q.gguf"))
    before = bitlathe(*job, "--report", page)
    after, promised = bitlathe(*job, *advice(page)), before["suggestions"][0]
    assert after["output_bytes"] - before["output_bytes"] == promised["extra_bytes"]
    assert 1 - loss(after) / loss(before) == pytest.approx(promised["share_removed"], rel=0.1)


def test_compare_locates_the_divergence_by_running_the_model(bitlathe, model, page):
    (text := page.with_name("text.txt")).write_text(TEXT * 10)
    output = page.with_name("q.gguf")
    job = ("quantize", model, "-o", output, "--scheme", "q8_0", "--override")
    compare = ("compare", model, output, "--data", text, "--tokens", 1024)
    bitlathe(*job, "blk.0.ffn_up=q2_k")
    report = bitlathe(*compare, "--report", page)
    assert report["loss_measure"] == "kl_divergence"
    assert max(report["layers"], key=lambda layer: layer["loss_share"])["name"] == "blk.0"
    assert "blk.*.ffn_up.weight" in browser.evaluate(page, 'return texts("#answers code")')
    bitlathe(*job, advice(page)[1])
    assert bitlathe(*compare)["kl_divergence"] < report["kl_divergence"] / 2


def test_the_onnx_page_finds_the_layer_that_does_the_damage(bitlathe, page):
    b = Builder()
    weights = b.normal(64, 64, scale=0.1)
    weights[0] = 20
    hidden = b.Mul(b.Tanh(b.linear("x", 64, 64)), np.float32([0] + [1] * 63))
    result = b.linear(b.Tanh(b.MatMul(hidden, weights, name=MARKUP)), 64, 64)
    source = page.with_name("model.onnx")
    b.save(source, [value("x", ["n", 64])], [value(result, ["n", 64])])
    np.save(samples := page.with_name("x.npy"), b.normal(64, 64))
    output = page.with_name("q.onnx")
    job = ("quantize", source, "-o", output, "--validation", samples, "--max-error", 1)
    before = bitlathe(*job, "--report", page)
    assert max(before["layers"], key=lambda layer: layer["loss_share"])["name"] == MARKUP
    assert bitlathe(*job, *advice(page))["output_error"] < before["output_error"] / 3
    report = bitlathe("compare", source, output, "--data", samples, "--report", page)
    shown = browser.evaluate(page, 'return texts("#answers strong")[1]')
    assert float(shown[:-1]) == pytest.approx(100 * report["output_error"], abs=0.01)


def test_the_histogram_of_a_static_layer_shows_what_is_clipped(bitlathe, page):
    source = page.with_name("model.onnx")
    onnx_models.residual_network(source)
    np.save(samples := page.with_name("x.npy"), onnx_models.images(40))
    flags = ("--calibration", samples, "--range", "percentile:99", "--max-error", 1)
    report = bitlathe("quantize", source, "-o", page.with_name("q.onnx"), *flags, "--report", page)
    for histogram in report["histograms"]:
        assert histogram["values"] == "inputs" and histogram["kept_max"] < histogram["end"]
        assert 0.005 < histogram["share_outside"] < 0.03
    widths = browser.evaluate(page, 'return all(".clipped").map(path => path.getTotalLength())')
    assert len(widths) == len(report["histograms"]) > 0


def test_no_override_is_offered_that_the_size_would_undo(bitlathe, model, page):
    (text := page.with_name("text.txt")).write_text(TEXT * 10)
    flags = ("--size", "7bpw", "--calibration", text, "--tokens", 512, "--report", page)
    report = bitlathe("quantize", model, "-o", page.with_name("q.gguf"), *flags)
    assert report["suggestions"] == [] and report["layers"]
    assert "--size" in browser.evaluate(page, 'return texts("#answers code")')


def test_advice_on_shared_weights_counts_their_second_copy(bitlathe, page):
    b = Builder()
    b.constant(b.normal(64, 64, scale=0.2), "w")
    result = b.MatMul(b.Tanh(b.MatMul("x", "w")), "w")
    b.save(source := page.with_name("m.onnx"), [value("x", [1, 64])], [value(result, [1, 64])])
    report = bitlathe("quantize", source, "-o", page.with_name("q.onnx"), "--report", page)
    assert {row["extra_bytes"] for row in report["suggestions"]} == {64 * 64 * 4}


def test_a_broken_tensor_is_named_before_any_other(bitlathe, page):
    np.savez(good := page.with_name("good.npz"), a=np.ones((4, 4)), b=np.ones((4, 4)))
    np.savez(bad := page.with_name("bad.npz"), a=np.full((4, 4), np.nan), b=np.zeros((4, 4)))
    bitlathe("compare", good, bad, "--report", page)
    assert browser.evaluate(page, 'return texts("#answers code")[0]') == "a"


def test_names_stay_text(bitlathe, page):
    source = page.with_name("<b>model.safetensors")
    save_file({MARKUP: np.random.default_rng(0).standard_normal((64, 64), "f4")}, source)
    job = ("quantize", source, "-o", page.with_name("<i>.safetensors"), "--scheme", "int4")
    terminal = bitlathe.run(*job, "--report", page)
    assert "\x1b" not in terminal.stdout + terminal.stderr + page.read_text()
    seen = browser.evaluate(
        page,
        """return {name: texts("#tensors td")[0], title: texts("h1")[0],
            injected: all("img, h1 i, code b").length, scripts: all("script").length}""",
    )
    assert seen["name"] == MARKUP.replace("\x1b", r"\x1b") and seen["title"].endswith(
        "<i>.safetensors"
    )
    assert (seen["injected"], seen["scripts"]) == (0, 2)
    assert bitlathe(*job, *advice(page))["tensors"][0]["type"] == "int8"


def test_a_page_that_cannot_be_written_stops_the_run_at_once(bitlathe, model, tmp_path):
    job = ("quantize", model, "-o", tmp_path / "q.gguf", "--report")
    assert ".html" in bitlathe.fails(*job, tmp_path / "report.json", status=2)
    assert "--dry-run" in bitlathe.fails(*job, tmp_path / "a.html", "--dry-run", status=2)
    assert "folder does not exist" in bitlathe.fails(*job, tmp_path / "missing/a.html")
    assert not list(tmp_path.iterdir())
