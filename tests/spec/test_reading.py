"""Specs as people type them, the shipped specs, and the schema."""

import json
import random

import jsonschema
import pytest
import yaml
from spec_schema import json_schema

from volnet import InputError
from volnet.spec.dump import dump_spec
from volnet.spec.load import SHIPPED, load_spec, parse_spec, shipped_specs

SPEC = """\
volnet: 1
network:
  nodes:
    input: {channels: 1}
    hidden: {channels: 4, norm: batch, activation: leaky_relu}
    pooled: {}
    output: {activation: sigmoid}
  edges:
    conv1: {type: conv, from: input, to: hidden, size: [1, 3, 3], padding: same}
    pool1:
      type: max_filter
      from: hidden
      to: pooled
      size: [1, 2, 2]
    conv2: {type: conv, from: pooled, to: output, size: 3}
data:
  train: [{raw: "em.h5:/raw", labels: "em.h5:/labels", region: "0:10,0:20,0:30"}]
train: {steps: 2000, optimizer: {rate: 0.0001}}
"""
RETYPED = [
    ("\n", "\r\n"),
    ("\n", "\r"),
    ("\n", " \t\n"),
    ("volnet", "\ufeffvolnet"),
    ("volnet", "---\n\t# a\tcomment\nvolnet"),
    ("volnet: 1\n", ""),
    (": ", ":\xa0"),
    ("  ", "\xa0 "),
    ("0.0001", "1e-4"),
    ("0.0001", "1E-4"),
    ("2000", "2e3"),
    ("2000", "2_000"),
    ("2000", "02000"),
    ("[1, 3, 3]", "1,3,3"),
    ("[1, 3, 3]", "1, 3, 3"),
    ("[1, 3, 3]", '"1,3,3"'),
    ("[1, 3, 3]", "1x3x3"),
    ("[1, 3, 3]", "[3, 3]"),
    ("[1, 2, 2]", "1,2,2"),
    ("[1, 2, 2]", "(1, 2, 2)"),
    ("[1, 2, 2]", "1 2 2"),
    ('"0:10,0:20,0:30"', "0:10,0:20,0:30"),
    ("type: conv,", "type: CONV,"),
    ("max_filter", "Max-Filter"),
    ("leaky_relu", "LeakyReLU"),
    ("leaky_relu", "{type: leaky_relu, args: 1e-2}"),
    ("sigmoid", "logistics"),
    ("batch", "Batch"),
    ("same", "SAME"),
    ("pooled: {}", "pooled:"),
    ("pooled: {}", "pooled: {norm: none, activation: none, bias: no}"),
    ("{type: conv, from: pooled,", "{<<: {type: conv, from: input, size: 5}, from: pooled,"),
]


@pytest.mark.parametrize(("old", "new"), RETYPED)
def test_other_ways_to_type_a_spec(tmp_path, old, new):
    (path := tmp_path / "spec.yaml").write_bytes(SPEC.replace(old, new).encode())
    assert dump_spec(load_spec(path)) == dump_spec(parse_spec(SPEC, path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_text_as_windows_saves_it(tmp_path, encoding):
    (path := tmp_path / "spec.yaml").write_text(f"\ufeff# größe\n{SPEC}", encoding, newline="\r\n")
    assert dump_spec(load_spec(path)) == dump_spec(parse_spec(SPEC, path))


@pytest.mark.parametrize(
    "name", ["no", "on", "1", "1e3", "null", "a.b", "a/b", "größe", 'x"y\\z', "<<", "a: b"]
)
def test_any_name_survives_a_dump(name):
    spec = parse_spec(SPEC.replace("hidden", json.dumps(name, ensure_ascii=False)))
    assert name in parse_spec(dump_spec(spec)).graph.nodes


def test_paths_start_from_the_spec_but_overridden_ones_from_here(tmp_path, monkeypatch):
    (folder := tmp_path / "specs").mkdir()
    (folder / "a.yaml").write_text(SPEC.replace("steps: 2000", "start_from: old"))
    monkeypatch.chdir(tmp_path)
    spec = load_spec("specs/a.yaml", ["data.train.0.labels=new.h5:/labels"])
    assert spec.data.train[0].raw == f"{folder / 'em.h5'}:/raw"
    assert spec.data.train[0].labels == f"{tmp_path / 'new.h5'}:/labels"
    assert spec.train.start_from == str(folder / "old")


def test_yaml_that_the_libraries_loaders_misread_or_refuse():
    text = "network: unet\nname: &a 2024_01\ntrain: {patch: 8,8,8, seed: &a 3, steps: *a}"
    spec = parse_spec(text)
    assert (spec.name, spec.train.patch, spec.train.steps) == ("2024_01", (8, 8, 8), 3)


def test_an_override_changes_one_use_of_an_alias():
    nodes = load_spec("n4", ["network.nodes.b.channels=7"]).graph.nodes
    assert [nodes[name].channels for name in ("a", "b", "b_max", "c")] == [48, 7, 7, 48]


def test_a_net_from_another_file_or_a_shipped_spec(tmp_path):
    (tmp_path / "net.yaml").write_text("unet: {widths: [2, 4]}")
    (tmp_path / "run.yaml").write_text("network: net.yaml\ntarget: {type: boundary}")
    graph = load_spec(tmp_path / "run.yaml", ["network.unet.widths=2,6"]).graph
    assert (graph.nodes["down1_1"].channels, graph.nodes["output"].channels) == (6, 1)
    assert parse_spec("network: n4").graph.edges == load_spec("n4").graph.edges


def test_damaged_specs_give_only_clean_errors():
    generator, outcomes = random.Random(0), set()
    scraps = [*"{}[]:,-&*!|>'\"#?%@`~\n\t 019.", "null", "<<", "1e999", ".nan", "{}", "[]", "9" * 30, "\x00"]
    for _ in range(600):
        start = generator.randrange(len(SPEC))
        text = SPEC[:start] + generator.choice(scraps) + SPEC[start + generator.randrange(8) :]
        try:
            outcomes.add(type(parse_spec(text)).__name__)
        except InputError:
            outcomes.add("refused")
    assert outcomes == {"Spec", "refused"}


@pytest.mark.parametrize(
    ("name", "field_of_view"), [("n4", (1, 95, 95)), ("vd2d", (1, 109, 109)), ("vd2d3d", (5, 85, 85))]
)
def test_published_architectures(name, field_of_view):
    assert load_spec(name).graph.patches.field_of_view() == field_of_view


def test_the_published_schema_is_current():
    published = json.loads((SHIPPED / "schema.json").read_text())
    assert published == json_schema(), "Run: python tests/spec_schema.py"
    jsonschema.Draft202012Validator.check_schema(published)


@pytest.mark.parametrize("name", shipped_specs())
def test_shipped_specs_load_and_fit_the_schema(name):
    for text in (shipped_specs()[name].read_text(), dump_spec(load_spec(name))):
        jsonschema.Draft202012Validator(json_schema()).validate(yaml.safe_load(text))


def test_the_schema_takes_short_forms_and_catches_mistakes():
    valid = jsonschema.Draft202012Validator(json_schema()).is_valid
    assert valid(yaml.safe_load(SPEC))
    short = "network: unet\ndata: {train: {raw: a, labels: b}, normalize: section}\n"
    assert valid(yaml.safe_load(short + "train: {optimizer: sgd, augment: false, loss: dice, patch: 8}"))
    for old, new in [
        ("channels: 4", "chanels: 4"),
        ("channels: 4", "channels: 0"),
        ("max_filter", "max"),
        ("leaky_relu", "leaky"),
        ("steps", "step"),
    ]:
        assert not valid(yaml.safe_load(SPEC.replace(old, new))), new
