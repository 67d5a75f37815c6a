"""Exported Core ML packages against Apple's coremltools, which reads them but cannot run them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import coremltools as ct
import numpy as np
import pytest
import random_models
import torch
from conftest import ROOT, Program
from coremltools.converters.mil import Builder
from coremltools.converters.mil.backend.mil.load import MILProtoExporter
from coremltools.converters.mil.frontend.milproto.load import load
from coremltools.converters.mil.mil import Function

PLAIN = [folder.name for folder in random_models.FAMILIES]
NEWER = [
    "gemma3",
    "gemma4_edge",
    "lfm2",
    "ministral3",
    "muse_glimmer",
    "nemotron_h",
    "phi3",
    "qwen3_5",
]
PREDICT = Path(
    os.environ.get("PD_COREML_PREDICT", Path(Program.path).parents[1] / "tests/bin/coreml_predict")
)
TANH_SEGMENTS = 32
# Every family as it is exported by default, and every other form for some of them.
CASES = [(family, "f16", "grouped", 15) for family in PLAIN + NEWER] + [
    ("llama2", "f16", "head", 14),
    ("qwen2", "q8", "head", 15),
    ("qwen2", "palette8", "grouped", 15),
    ("qwen3", "q8", "grouped", 14),
    ("gemma3", "palette4", "head", 15),
    ("gemma4_edge", "f16", "grouped", 14),
    ("qwen3_5", "q8", "grouped", 14),
    ("qwen3_5", "palette4", "grouped", 15),
]
each_case = pytest.mark.parametrize(("family", "weights", "attention", "macos"), CASES)


def export(pd, model, out, *options):
    result = pd("export", model, "--random-weights", "--out", out, *options)
    return [Path(package) for package in result["packages"]]


def export_family(pd, family, out, weights, attention, macos):
    shape = ["--chunk", 32, "--context", 192, "--layers-per-package", 2]
    form = ["--weights", weights, "--attention", attention, "--macos", macos]
    config = json.loads((ROOT / "tests/families" / family / "config.json").read_text())
    if "hybrid_override_pattern" in config:  # MLPs in the place of experts
        config["hybrid_override_pattern"] = config["hybrid_override_pattern"].replace("E", "-")
    (out.parent / "config.json").write_text(json.dumps(config))
    return export(pd, out.parent, out, *shape, *form)


class Loaded:
    """A package that coremltools has rebuilt, which checks the types of every op."""

    def __init__(self, package):
        self.model = ct.models.MLModel(str(package), skip_model_load=True)
        self.spec = self.model.get_spec()
        self.weights = Path(self.model.weights_dir)
        self.program = load(self.spec, self.spec.specificationVersion, str(self.weights))
        self.version = self.spec.specificationVersion

    def check_description(self):
        """coremltools itself accepts a description that disagrees with the program."""
        whole = self.spec.description
        descriptions = {one.name: one for one in whole.functions} or {"main": whole}
        assert descriptions.keys() == self.program.functions.keys()
        if whole.functions:
            assert whole.defaultFunctionName in descriptions
            assert not whole.input
        for name, description in descriptions.items():
            function = self.program.functions[name]
            for features, variables in (
                (description.input, function.inputs.values()),
                (description.output, function.outputs),
            ):
                described = [(f.name, tuple(f.type.multiArrayType.shape)) for f in features]
                assert described == [(variable.name, variable.shape) for variable in variables]
                for feature in features:
                    array = feature.type.multiArrayType
                    assert array.dataType == array.FLOAT16


def encoded_ops(program, weights):
    """Each op by its output's name, with a blob's record and data in place of its offset."""
    file = (weights / "weight.bin").read_bytes()

    def encoded(value):
        if not value.HasField("blobFileValue"):
            return value
        record = value.blobFileValue.offset
        size, start = np.frombuffer(file, "<u8", 2, record + 8).tolist()
        head = file[record : record + 16]
        return value.type, value.blobFileValue.fileName, head, file[start : start + size]

    return {
        (name, opset, op.outputs[0].name): (
            op.type,
            list(op.outputs),
            {
                key: [one.name or encoded(one.value) for one in bound.arguments]
                for key, bound in op.inputs.items()
            },
            {key: encoded(value) for key, value in op.attributes.items()},
        )
        for name, function in program.functions.items()
        for opset, block in function.block_specializations.items()
        for op in block.operations
    }


def reencoded_ops(loaded, folder):
    folder.mkdir()
    loaded.program.validate = lambda **_: None  # It asks for a converter's debugging scopes.
    program = MILProtoExporter(loaded.program, str(folder), loaded.version).export()
    return encoded_ops(program, folder)


@each_case
def test_loads_reencodes_and_evaluates(pd, tmp_path, family, weights, attention, macos):
    if not PREDICT.exists():
        pytest.skip(f"{PREDICT} is not built; run `make test-oracles`")
    packages = export_family(pd, family, tmp_path / "out", weights, attention, macos)
    manifest = json.loads((tmp_path / "out/export.json").read_text())
    assert [entry["path"] for entry in manifest["packages"]] == [p.name for p in packages]
    assert (manifest["weights"], manifest["attention"]) == (weights, attention)
    for package in packages:
        loaded = Loaded(package)
        assert loaded.version == {14: 8, 15: 9}[macos]
        loaded.check_description()
        check_simulator(package, loaded, tmp_path)
        ours = encoded_ops(loaded.spec.mlProgram, loaded.weights)
        theirs = reencoded_ops(loaded, tmp_path / package.stem)
        assert ours.keys() == theirs.keys()
        assert [name for name in ours if ours[name] != theirs[name]] == []


def widened(value):
    return value.astype(np.float32) if getattr(value, "dtype", None) == np.float16 else value


def evaluate_op(op, values):
    if op.op_type == "const":
        return op.outputs[0].val
    if op.op_type.startswith("constexpr_"):
        return op.materialized_val_inference()
    arguments = {
        name: [widened(values[part.name]) for part in bound]
        if isinstance(bound, (list, tuple))
        else widened(values[bound.name])
        for name, bound in op.inputs.items()
    }
    if op.op_type == "conv":  # coremltools gives it no value
        x, weight, bias = (arguments.get(name) for name in ("x", "weight", "bias"))
        tensors = [None if one is None else torch.tensor(one) for one in (x, weight, bias)]
        return torch.conv2d(*tensors, groups=int(arguments["groups"])).half().numpy()
    if op.op_type == "reduce_max":  # its own value fails with today's numpy
        axes, keep = tuple(arguments["axes"]), bool(arguments["keep_dims"])
        return arguments["x"].max(axes, keepdims=keep).astype(np.float16)
    if op.op_type == "tanh":  # The simulator has the hardware's table.
        knots = np.linspace(0, 4, TANH_SEGMENTS + 1)
        size = np.interp(abs(arguments["x"]), knots, np.tanh(knots), right=1)
        return np.copysign(size, arguments["x"]).astype(np.float16)
    with Function({}, opset_version=op.opset_version):
        return getattr(Builder, op.op_type)(**arguments).val.astype(np.float16)


def random_input(generator, name, shape):
    if name.startswith("mask"):
        return np.where(generator.random(shape) < 0.5, 0, -40000).astype(np.float16)
    if name == "real":
        return np.ones(shape, np.float16)
    return generator.uniform(-1, 1, shape).astype(np.float16)


def check_simulator(package, loaded, folder):
    """On the function with the largest capacity."""
    functions = loaded.spec.description.functions
    function = loaded.program.functions[functions[-1].name if functions else "main"]
    generator = np.random.default_rng(1)
    values = {name: random_input(generator, name, x.shape) for name, x in function.inputs.items()}
    for name, value in values.items():
        value.tofile(folder / name)
    subprocess.run([PREDICT, package, folder], check=True, timeout=60)

    for op in function.operations:
        values[op.outputs[0].name] = evaluate_op(op, values)
    assert len(function.outputs) >= 2
    for output in function.outputs:
        expected = widened(values[output.name])
        actual = widened(np.fromfile(folder / output.name, np.float16)).reshape(expected.shape)
        # Sums in another order round a few results the other way, by one part in 1,000 each.
        assert np.linalg.norm(actual - expected) < 2e-3 * np.linalg.norm(expected), output.name


def test_full_shape_of_tinyllama(pd, tmp_path):
    try:
        packages = export(pd, ROOT / "bench/shapes/tinyllama", tmp_path / "out")
        for package, outputs in zip(packages, [10, 10, 10, 10, 10, 5], strict=True):
            loaded = Loaded(package)
            loaded.check_description()
            assert sorted(loaded.program.functions) == ["past_2048", "past_384"]
            for function in loaded.program.functions.values():
                assert function.inputs["x"].shape == (1, 2048, 1, 128)
                assert len(function.outputs) == outputs
    finally:
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
