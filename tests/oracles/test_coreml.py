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
from conftest import ROOT, Program
from coremltools.converters.mil import Builder
from coremltools.converters.mil.backend.mil.load import MILProtoExporter
from coremltools.converters.mil.frontend.milproto.load import load
from coremltools.converters.mil.mil import Function

FAMILIES = [folder.name for folder in random_models.FAMILIES]
PREDICT = Path(
    os.environ.get("PD_COREML_PREDICT", Path(Program.path).parents[1] / "tests/bin/coreml_predict")
)
FORMS = [("f16", "grouped"), ("q8", "head"), ("f16", "head"), ("q8", "grouped")]


def export(pd, model, out, *options):
    result = pd("export", model, "--random-weights", "--out", out, *options)
    return [Path(package) for package in result["packages"]]


def export_family(pd, family, out, weights, attention):
    shape = ["--chunk", 32, "--context", 96, "--layers-per-package", 2]
    form = ["--weights", weights, "--attention", attention]
    return export(pd, ROOT / "tests/families" / family, out, *shape, *form)


class Loaded:
    """A package that coremltools has rebuilt, which checks the types of every op."""

    def __init__(self, package):
        self.model = ct.models.MLModel(str(package), skip_model_load=True)
        self.spec = self.model.get_spec()
        self.weights = Path(self.model.weights_dir)
        self.program = load(self.spec, self.spec.specificationVersion, str(self.weights))
        self.main = self.program.functions["main"]

    def check_description(self):
        """coremltools itself accepts a description that disagrees with the program."""
        assert self.spec.specificationVersion == 8
        assert list(self.program.functions) == ["main"]
        description = self.spec.description
        for features, variables in (
            (description.input, self.main.inputs.values()),
            (description.output, self.main.outputs),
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

    block = program.functions["main"].block_specializations["CoreML7"]
    return {
        op.outputs[0].name: (
            op.type,
            list(op.outputs),
            dict(op.inputs),
            {name: encoded(value) for name, value in op.attributes.items()},
        )
        for op in block.operations
    }


def reencoded_ops(loaded, folder):
    folder.mkdir()
    loaded.program.validate = lambda **_: None  # It asks for a converter's debugging scopes.
    program = MILProtoExporter(loaded.program, str(folder), 8).export()
    return encoded_ops(program, folder)


@pytest.mark.parametrize(("weights", "attention"), FORMS)
@pytest.mark.parametrize("family", FAMILIES)
def test_loads_and_reencodes(pd, tmp_path, family, weights, attention):
    packages = export_family(pd, family, tmp_path / "out", weights, attention)
    manifest = json.loads((tmp_path / "out/export.json").read_text())
    assert [entry["path"] for entry in manifest["packages"]] == [p.name for p in packages]
    assert (manifest["weights"], manifest["attention"]) == (weights, attention)
    for package in packages:
        loaded = Loaded(package)
        loaded.check_description()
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
        product = arguments["weight"][:, :, 0, 0] @ arguments["x"][0, :, 0]
        bias = np.reshape(arguments.get("bias", 0), (-1, 1))
        return (product + bias)[None, :, None].astype(np.float16)
    with Function({}, opset_version=ct.target.iOS17):
        return getattr(Builder, op.op_type)(**arguments).val.astype(np.float16)


def random_input(generator, name, shape):
    if name.startswith("mask"):
        return np.where(generator.random(shape) < 0.5, 0, -40000).astype(np.float16)
    return generator.uniform(-1, 1, shape).astype(np.float16)


@pytest.mark.parametrize(("weights", "attention"), FORMS[:2])
@pytest.mark.parametrize("family", ["llama2", "qwen2", "qwen3"])
def test_evaluates_to_the_simulators_result(pd, tmp_path, family, weights, attention):
    if not PREDICT.exists():
        pytest.skip(f"{PREDICT} is not built; run `make test-oracles`")
    package = export_family(pd, family, tmp_path / "out", weights, attention)[0]
    main = Loaded(package).main
    generator = np.random.default_rng(1)
    values = {name: random_input(generator, name, x.shape) for name, x in main.inputs.items()}
    for name, value in values.items():
        value.tofile(tmp_path / name)
    subprocess.run([PREDICT, package, tmp_path], check=True, timeout=60)

    for op in main.operations:
        values[op.outputs[0].name] = evaluate_op(op, values)
    assert len(main.outputs) == 5
    for output in main.outputs:
        expected = widened(values[output.name])
        actual = widened(np.fromfile(tmp_path / output.name, np.float16)).reshape(expected.shape)
        # Sums in another order round a few results the other way, by one part in 1,000 each.
        assert np.linalg.norm(actual - expected) < 2e-3 * np.linalg.norm(expected), output.name


def test_full_shape_of_tinyllama(pd, tmp_path):
    try:
        packages = export(pd, ROOT / "bench/shapes/tinyllama", tmp_path / "out")
        for package, outputs in zip(packages, [9, 9, 9, 9, 9, 4], strict=True):
            loaded = Loaded(package)
            loaded.check_description()
            assert loaded.main.inputs["x"].shape == (1, 2048, 1, 128)
            assert len(loaded.main.outputs) == outputs
    finally:
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
