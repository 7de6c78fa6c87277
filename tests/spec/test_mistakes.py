"""Each mistake in a spec gets its file, its line and the way out."""

import pytest

from volnet import InputError
from volnet.spec.load import load_spec, parse_spec

SPEC = """\
volnet: 1
network:
  nodes:
    input: {channels: 1}
    hidden: {channels: 4, activation: relu}
    pooled: {}
    output: {activation: sigmoid}
  edges:
    conv1: {type: conv, from: input, to: hidden, size: [1, 3, 3]}
    pool1: {type: max_filter, from: hidden, to: pooled, size: [1, 3, 3]}
    conv2: {type: conv, from: pooled, to: output, size: 3}
data:
  train: [{raw: "missing.h5:/raw", labels: "missing.h5:/labels"}]
target: {type: affinities}
train: {steps: 20, patch: [4, 4, 4], loss: {bce: 1.0}}
"""


def extra(edge):
    """The change that adds an edge as line 11."""
    return "    conv2:", f"    extra: {{{edge}}}\n    conv2:"


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("channels: 4", "chanels: 4", 5, 'node "hidden" has no key "chanels". Did you mean "channels"?'),
        ("size: 3", "sise: 3", 11, 'edge "conv2" has no key "sise". Did you mean "size"?'),
        ("network:", "netwrok:", 2, 'Did you mean "network"?'),
        ("steps", "stpes", 15, '"train" has no key "stpes". Did you mean "steps"?'),
        ("labels:", "lables:", 13, 'Did you mean "labels"?'),
        ("type: affinities", "type: afinities", 14, 'Did you mean "affinities"?'),
        ("type: affinities", "ofsets: 1", 14, '"target" has no key "ofsets". Did you mean "offsets"?'),
        ("type: affinities", "type: classes", 14, "goes with a label for each channel"),
        ("type: affinities", "classes: [1, 2]", 14, "goes with a label for each channel"),
        ("type: affinities", "outputs: {output: {grow: -1}}", 14, '"target.outputs.output.grow" is -1'),
        ("bce", "bse", 15, 'Did you mean "bce"?'),
        (
            "from: pooled",
            "from: poled",
            11,
            'reads from "poled", which is not a node. Did you mean "pooled"?',
        ),
        ("to: output", "to: outptu", 11, 'leads to "outptu", which is not a node. Did you mean "output"?'),
        ("to: output", "to: nowhere", 11, "Choose from: input, hidden, pooled, output."),
        (*extra("type: identity, from: pooled, to: hidden"), 11, "cycle: hidden -> pooled -> hidden"),
        (*extra("type: identity, from: pooled, to: pooled"), 11, "cycle: pooled -> pooled"),
        ("pooled: {}", "pooled: {}\n    spare: {}", 7, 'node "spare" has no edges'),
        ("to: hidden", "to: pooled", 5, 'No edge leads to node "hidden"'),
        ("max_filter", "maxfilter", 10, 'Did you mean "max_filter"?'),
        ("type: max", "typ: max", 10, 'Did you mean "type" by "typ"?'),
        ("relu", "rellu", 5, 'Did you mean "relu"?'),
        ("relu", "{type: tanh, args: [1, 2, 3]}", 5, '"tanh" takes 2 args'),
        ("relu", "relu, norm: group, groups: 3", 5, "do not split into 3 groups"),
        ("relu", "relu, axis: z", 5, 'only with "combine: concat"'),
        (", size: 3", "", 11, 'needs the key "size"'),
        ("size: 3", "size: 0", 11, "must be from 1"),
        ("size: 3", "size: 2.5", 11, "Give whole numbers as z,y,x"),
        ("size: 3", "size: 3, padding: smae", 11, 'Did you mean "same"?'),
        ("size: 3", "size: 3, repeat: 2", 11, 'must divide "size"'),
        ("size: 3", "size: 3, init: {type: uniform, args: [1, 0]}", 11, "lower bound first"),
        ("size: 3", "size: 3, share: conv", 11, 'Did you mean "conv1"?'),
        ("size: 3", "size: 3, share: conv1", 11, '"size" differs ([3, 3, 3] and [1, 3, 3])'),
        ("size: 3", "size: [1, 3, 3], share: conv1", 11, "takes 4 channels to 4, but"),
        ("channels: 4", "channels: true", 5, "Give a whole number"),
        ("channels: 4, ", "", 5, 'Nothing says how many channels node "hidden" has'),
        (
            "pooled: {}",
            "pooled: {channels: 5}",
            10,
            'is 5 x 3 x 3 x 3, but edge "pool1" brings 4 x 3 x 3 x 3',
        ),
        ("pooled: {}", "pooled: {channels: 5, combine: concat}", 6, 'Write "channels: 4"'),
        (
            *extra("type: identity, from: hidden, to: pooled"),
            11,
            'node "pooled" sums "pool1" (4 x 3 x 3 x 3) and "extra" (4 x 3 x 5 x 5). '
            'Add a crop edge of [0, 1, 1] after "extra".',
        ),
        (*extra("type: crop, from: hidden, to: pooled, offset: 2"), 11, 'Change crop "extra" to [0, 1, 1]'),
        (*extra("type: max_pool, from: hidden, to: pooled, size: 2"), 11, "subsampled differently along z"),
        (
            *extra("type: crop, from: hidden, to: pooled, dilate_after: 2"),
            11,
            'dilation [1, 1, 1] from "pool1"',
        ),
        (
            "max_filter, from: hidden, to: pooled, size: [1, 3, 3]",
            "upsample, from: hidden, to: pooled, size: 5",
            15,
            "valid patches are 3,3,3 and 8,8,8",
        ),
        (
            'raw: "missing.h5:/raw"',
            "raw: {inptu: a.h5}",
            13,
            'not an input of the net. Did you mean "input"?',
        ),
        ("volnet: 1", "volnet: 2\nnew_key: 1", 1, "format version 2, and this volnet reads up to version 1"),
        ("    pooled", "\tpooled", 6, "has a tab"),
        ("pooled: {}", "pooled:\t{}", 6, "has a tab"),
        ("pooled: {}", "pooled: {}\n    hidden: {}", 7, 'The key "hidden" repeats that of line 5'),
        ("size: 3", "size: 3, size: 5", 11, 'The key "size" repeats'),
        ("pooled: {}", "pooled: {", 8, "not valid YAML"),
        ("pooled: {}", "pooled: *nothing", 6, "has no anchor"),
        ("pooled: {}", "pooled: &self {a: *self}", 6, "has no anchor"),
        ("relu", "!!python/name:math.tanh x", 5, "no YAML tags"),
        ("target:", "---\ntarget:", 14, "A second document"),
        ("pooled: {}", "pooled: " + "[" * 50 + "]" * 50, 6, "levels deep"),
        ("pooled: {}", "pooled: " + "[" * 900 + "]" * 900, 6, "levels deep"),
        ("channels: 4", "channels: 2000000000", 2, "does not fit in this machine's"),
        ("size: 3", "size: 3, dilation: 1000000", 2, "does not fit in this machine's"),
        (SPEC, "", 1, "This is not a spec"),
        (SPEC, "network: unte", 1, 'Did you mean "unet"?'),
        (SPEC, "network: {unet: {widths: [4, 8], pools: [2, 2]}}", 1, '2 widths need 1 "pools", not 2'),
    ],
    ids=lambda value: str(value)[:24],
)
def test_mistake(old, new, line, message):
    with pytest.raises(InputError) as caught:
        parse_spec(SPEC.replace(old, new, 1))
    assert str(caught.value).startswith(f"spec.yaml:{line}: ")
    assert message in str(caught.value)


@pytest.mark.parametrize("command", ["describe", "train"])
def test_commands_report_a_mistake_before_they_read_data(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.yaml").write_text(SPEC.replace("from: pooled", "from: poled"))
    assert cli(command, "net.yaml", code=2).stderr.startswith('Error: net.yaml:11: edge "conv2" reads from')
    assert [path.name for path in tmp_path.iterdir()] == ["net.yaml"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=1", 'Did you mean "steps"?'),
        ("train.steps", "Write key=value"),
        ("train.steps=many", "a whole number"),
        ("data.train.3.raw=x", "Give a number from 0 to 1"),
        ("train.steps.more=1", 'has no key "more"'),
        ("network.edges.conv2.from=poled", 'Did you mean "pooled"?'),
    ],
)
def test_a_mistaken_override_is_named(override, message):
    with pytest.raises(InputError) as caught:
        parse_spec(SPEC, overrides=[override])
    assert str(caught.value).startswith(f"--set {override}: ")
    assert message in str(caught.value)


def test_a_mistake_in_an_included_net_names_that_file(tmp_path):
    (tmp_path / "net.yaml").write_text(SPEC.replace("relu", "rellu"))
    (tmp_path / "run.yaml").write_text("network: net.yaml")
    with pytest.raises(InputError, match=r"net\.yaml:5: "):
        load_spec(tmp_path / "run.yaml")
    (tmp_path / "net.yaml").write_text("network: run.yaml")
    with pytest.raises(InputError, match="includes itself"):
        load_spec(tmp_path / "run.yaml")


def test_limits_count_what_aliases_and_includes_expand_to(tmp_path):
    laughs = ["a0: &a0 [x, x]", *(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]" for n in range(1, 20))]
    with pytest.raises(InputError, match="over 1 MB once its aliases and includes are expanded"):
        parse_spec("\n".join(laughs))

    (tmp_path / "net.yaml").write_text(f"name: {'x' * 600_000}\n{SPEC}")
    (tmp_path / "run.yaml").write_text(f"name: {'x' * 600_000}\nnetwork: net.yaml")
    with pytest.raises(InputError, match="over 1 MB once"):
        load_spec(tmp_path / "run.yaml")

    (tmp_path / "long.yaml").write_text(SPEC + "#" * 2**20)
    with pytest.raises(InputError, match="over 1 MB"):
        load_spec(tmp_path / "long.yaml")

    with pytest.raises(InputError, match="10,004 nodes"):
        parse_spec(SPEC.replace("  edges:", "".join(f"    n{n}:\n" for n in range(10_000)) + "  edges:"))


def test_files_that_are_no_spec(tmp_path):
    for name, content, message in [
        ("latin.yaml", "\n# caf\xe9".encode("latin-1"), r"latin\.yaml:2: This is not UTF-8"),
        ("binary.yaml", b"\x01\x02\x00", "not text"),
        ("net.znn", b"nodes input", "volnet import-znn"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=message):
            load_spec(tmp_path / name)
    with pytest.raises(InputError, match=r'Did you mean ".*latin\.yaml"'):
        load_spec(tmp_path / "latim.yaml")
