"""`bitlathe llama-quantize` beside the program itself, on the same command lines."""

import shlex
import shutil

import gguf
import llama_cpp
import numpy as np
import pytest
from generated import importance_for, write_imatrix, write_llama_gguf

SMALL = {"hidden": 256, "layers": 9, "kv_heads": 1}


def two_rows(arrays):
    for name, array in arrays.items():
        arrays[name] = array[:2] if array.ndim > 1 else array


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    model = write_llama_gguf(folder / "m.gguf", **SMALL, edit=two_rows)
    write_llama_gguf(folder / "tied.gguf", **SMALL, tied=True, edit=two_rows)
    write_llama_gguf(folder / "s.gguf", **SMALL, tensors_per_part=50, edit=two_rows)
    llama_cpp.quantize(model, folder / "q8.gguf", "q8_0")
    write_imatrix(folder / "im.gguf", importance_for(model))
    (folder / "types.txt").write_text("attn_v=q8_0\n  blk\\.[12]\\.FFN_down=Q5_K attn_k=f16\n")
    return folder


def written(folder, inputs):
    """For each new file, its metadata and the type and shape of each tensor."""
    files = {}
    for path in folder.iterdir():
        if not (inputs / path.name).exists():
            metadata = llama_cpp.metadata(path)
            # The release on the PATH keeps the text's folder, and the current one does not.
            if dataset := metadata.get("quantize.imatrix.dataset"):
                metadata["quantize.imatrix.dataset"] = dataset.rpartition("/")[2]
            reader = gguf.GGUFReader(path)
            kinds = {key: reader.fields[key].types for key in metadata}
            tensors = {it.name: (it.tensor_type.name, list(it.shape)) for it in reader.tensors}
            files[path.name] = metadata, kinds, tensors
    return files


@pytest.mark.parametrize(
    "line",
    [
        "--imatrix im.gguf m.gguf out.gguf Q4_K_M 8",
        "m.gguf q4_k",
        "m.gguf 15 2",
        "m.gguf out.bin 7",
        "q8.gguf out.gguf COPY",
        "--pure m.gguf out.gguf Q4_K_M 0",
        "--pure --output-tensor-type q8_0 tied.gguf out.gguf Q4_K_M",
        "--output-tensor-type q5_K tied.gguf out.gguf Q3_K_M",
        "--token-embedding-type Q8_0 --output-tensor-type f16 m.gguf out.gguf IQ4_XS",
        "--token-embedding-type q8_0 --output-tensor-type q4_0 tied.gguf out.gguf Q2_K",
        "--token-embedding-type q8_0 --tensor-type attn_v=q4_0 m.gguf out.gguf BF16",
        "--leave-output-tensor --output-tensor-type q8_0 m.gguf out.gguf Q4_0",
        "--leave-output-tensor tied.gguf out.gguf Q4_0",
        "--tensor-type 'blk\\.[01]\\.(ffn_down|attn_v)=q2_k' m.gguf out.gguf Q4_K_M",
        "--tensor-type attn_k=q5_0 --tensor-type-file types.txt"
        " --tensor-type attn=q4_1 m.gguf out.gguf Q6_K",
        "--allow-requantize q8.gguf out.gguf Q4_K_S",
        "--imatrix im.gguf --include-weights ffn --include-weights attn_v m.gguf out.gguf Q4_0",
        "--imatrix im.gguf --exclude-weights ffn_down m.gguf out.gguf IQ4_NL",
        "--imatrix im.gguf --include-weights nothing m.gguf out.gguf Q4_0",
        "--override-kv general.name=str:a=b:c --override-kv x.n=int:7 --override-kv x.f=float:1e-3"
        " --override-kv tokenizer.ggml.add_bos_token=bool:false m.gguf out.gguf Q8_0",
        "--imatrix im.gguf --prune-layers 7,0 --prune-layers 3 m.gguf out.gguf Q4_K_M",
        "--keep-split s-00001-of-00002.gguf out.gguf Q5_K_M",
        "--keep-split m.gguf Q8_0",
        "s-00001-of-00002.gguf out.gguf Q5_K_M",
        "--imatrix im.gguf m.gguf out.gguf IQ2_XXS",
        "--dry-run m.gguf IQ2_XXS",
    ],
)
def test_types_and_metadata_are_llama_quantizes(bitlathe, inputs, tmp_path, line):
    link = tmp_path / "llama-quantize"
    link.symlink_to(bitlathe.path)
    results = []
    for name, program in {"ours": link, "stock": "llama-quantize"}.items():
        shutil.copytree(inputs, tmp_path / name)
        llama_cpp.run(program, *shlex.split(line), cwd=tmp_path / name)
        results.append(written(tmp_path / name, inputs))
    assert results[0] == results[1]
    assert bool(results[0]) != ("--dry-run" in line)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m.gguf out.gguf", "INPUT [OUTPUT] TYPE [THREADS]"),
        ("m.gguf out.gguf Q4_0 many", "INPUT [OUTPUT] TYPE [THREADS]"),
        ("m.gguf out.gguf Q9_K", "is not a scheme for GGUF"),
        ("m.gguf out.gguf 4", "is not a scheme for GGUF"),
        ("m.gguf m.gguf Q4_0", "is also an input"),
        ("m.gguf out.gguf IQ2_XS", "--imatrix"),
        ("q8.gguf out.gguf Q4_0", "--allow-requantize"),
        ("--tensor-type attn_v m.gguf Q4_0", "REGEX=SCHEME"),
        ("--output-tensor-type q9 m.gguf Q4_0", "GGUF's tensor types"),
        ("--include-weights a --exclude-weights b m.gguf Q4_0", "not both"),
        ("--override-kv a=int:-1 m.gguf Q4_0", "KEY=int:N"),
        ("--override-kv general.alignment=int:0 m.gguf Q4_0", "the file's layout"),
        ("--prune-layers 1,x m.gguf Q4_0", "such as 20,21"),
        ("--prune-layers 0,1,2,3,4,5,6,7,8 m.gguf Q4_0", "none of the model's 9 layers"),
        ("--max-buffer-size 0 m.gguf Q4_0", "--max-buffer-size"),
    ],
)
def test_mistakes_are_refused(bitlathe, inputs, line, message):
    before = set(inputs.iterdir())
    assert message in bitlathe.fails("llama-quantize", *line.split(), status=2, cwd=inputs)
    assert set(inputs.iterdir()) == before


def test_the_bytes_are_those_of_quantize(bitlathe, inputs, tmp_path):
    """Also with rules as Notepad saves them."""
    rules = tmp_path / "rules.txt"
    rules.write_text("attn_q=q8_0\nffn_up=q5_0\n", encoding="utf-8-sig", newline="\r\n")
    flags = ["--imatrix", "im.gguf", "--max-buffer-size", 64, "--tensor-type-file", rules]
    bitlathe("llama-quantize", *flags, "m.gguf", tmp_path / "a.gguf", "IQ3_XS", cwd=inputs)
    flags = ["--imatrix=im.gguf", "--override=attn_q=q8_0", "--override=ffn_up=q5_0"]
    bitlathe("quantize", "m.gguf", "-o", tmp_path / "b.gguf", "--scheme=iq3_xs", *flags, cwd=inputs)
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


def test_pruned_layers_keep_their_own_importance_and_settings(bitlathe, tmp_path):
    settings = {"feed_forward_length": [512, 512, 512]}
    model = write_llama_gguf(tmp_path / "m.gguf", layers=3, settings=settings)
    flags = ["--pure", "--imatrix", write_imatrix(tmp_path / "i.gguf", importance_for(model))]
    whole, pruned = tmp_path / "whole.gguf", tmp_path / "pruned.gguf"
    bitlathe("llama-quantize", *flags, model, whole, "Q4_K_M")
    bitlathe("llama-quantize", *flags, "--prune-layers", 1, model, pruned, "Q4_K_M")
    kept = {
        name.replace("blk.2.", "blk.1."): data
        for name, data in llama_cpp.tensor_bytes(whole).items()
        if not name.startswith("blk.1.")
    }
    assert llama_cpp.tensor_bytes(pruned) == kept
    assert np.isfinite(llama_cpp.logits(pruned, [1, 2, 3])).all()


def test_pruning_minds_settings_that_go_by_a_layers_number(bitlathe, tmp_path):
    settings = {"leading_dense_block_count": 2, "nextn_predict_layers": 1}
    settings["attention.sliding_window"] = 8
    model = write_llama_gguf(tmp_path / "m.gguf", layers=4, settings=settings)
    result = bitlathe.run("llama-quantize", "--prune-layers=0,3", model, tmp_path / "p.gguf", "F16")
    found = llama_cpp.metadata(tmp_path / "p.gguf")
    assert (found["llama.leading_dense_block_count"], found["llama.nextn_predict_layers"]) == (1, 0)
    assert "kinds of attention" in result.stdout + result.stderr
