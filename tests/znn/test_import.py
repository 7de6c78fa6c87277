"""import-znn on ZNN's own nets and configs, and on files that are odd or broken."""

import contextlib
import json
import random
import shutil

import h5py
import numpy as np
import pytest
import torch
from conftest import SHARED

from volnet import InputError, import_znn, load_model, read_volume, write_volume
from volnet.network.model import read_extra, read_model, unpack_tensors
from volnet.network.module import Network
from volnet.network.znn import STDIO_GROUP
from volnet.spec import costs
from volnet.spec.dump import dump_spec
from volnet.spec.znn.translate import translate

NETS = sorted(path.name for path in SHARED.glob("znn/nets/*.znn"))
NET = """\
nodes input
type input
size 1

edges first
type conv
size 1,2,3
stride 1,2,2
init uniform
init_args 0.05
eta 0.5
input input
output hidden

nodes hidden
type transfer
function tanh
function_args 1.7159,0.6666
size 2

edges last
type conv
size 1,2,1
input hidden
output output

nodes output
type transfer
function linear
size 2
"""
CONFIG = """\
[parameters]
fdata_spec = data.spec
out_type = boundary
train_outsz = 1,6,6
train_range = 1
test_range = 2
eta = 0.02
momentum = 0.9
Max_iter = 3
is_bd_mirror = no
is_data_aug = yes
rebalance_mode = global
"""
DATASET = """\
[image1]
fnames = raw.h5
pp_types = standard3D
[label1]
fnames = labels.h5
pp_types = binary_class
[sample1]
input = 1
output = 1
[sample2]
input = 1
output = 1
"""
FILES = {"net.znn": NET, "run.cfg": CONFIG, "data.spec": DATASET}


@pytest.fixture
def lab(tmp_path):
    """A folder with a small net, its config and its data set."""
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def write_checkpoint(path, **changes):
    generator = np.random.default_rng(0)
    shapes = {
        "first/filters": (1, 2, 1, 2, 3),
        "last/filters": (2, 2, 1, 2, 1),
        "hidden/biases": 2,
        "output/biases": 2,
    }
    with h5py.File(path, "w") as file:
        for name, shape in (
            shapes | {key.replace("__", "/"): shape for key, shape in changes.items()}
        ).items():
            if shape:
                file[name] = generator.normal(size=shape)
    return path


@pytest.mark.parametrize("name", NETS)
@torch.no_grad()
def test_every_net_imports_and_runs(shared, tmp_path, name):
    import_znn(shared / "znn/nets" / name, tmp_path / "model")
    network = load_model(tmp_path / "model", engine="direct")
    graph = network.graph
    sizes = graph.patches.input_sizes((1, 1, 2))
    # The largest nets are slow even for one voxel, so they run on shapes alone.
    device = "cpu" if costs.operations(graph, graph.shapes(sizes)) < 4e9 else "meta"
    inputs = {
        node: torch.randn(1, graph.nodes[node].channels, *size, device=device) for node, size in sizes.items()
    }
    output = network.to(device)(inputs)
    assert output.shape[2:] == (1, 1, 2)
    assert output.is_meta or output.isfinite().all()


def test_without_a_config_the_net_stands_as_it_is(lab):
    assert import_znn(lab / "net.znn", lab / "model") == []
    model = read_model(lab / "model")
    assert (model.normalization["input"].method, model.outputs, model.edge) == ("none", {}, "mirror")
    assert model.spec.train.optimizer.layers["first"].rate == 0.5
    text = (lab / "model/spec.yaml").read_text()
    assert "    hidden: {channels: 2, activation: {type: tanh, args: [1.7159, 0.6666]}}\n" in text
    assert "size: [1, 2, 3], dilate_after: [1, 2, 2], init: {type: uniform, args: [-0.05, 0.05]}}\n" in text


def test_znns_own_affinity_config(shared, tmp_path, cli):
    (tmp_path / "python").mkdir()
    (data := tmp_path / "dataset/test").mkdir(parents=True)
    config = shutil.copy(shared / "znn/configs/affinity.cfg", tmp_path / "python")
    arguments = (
        "import-znn",
        shared / "znn/nets/N4_A_even.znn",
        "--config",
        config,
        "--out",
        tmp_path / "model",
    )
    notices = cli(*arguments).stderr
    assert all(part in notices for part in ("--dataset", "standard2D is assumed", "num_threads", "is_visual"))

    shutil.copy(shared / "znn/configs/test.spec", data / "dataset.spec")
    assert "is assumed" not in cli(*arguments, "--overwrite").stderr
    model = read_model(tmp_path / "model")
    spec, znn_order = model.spec, [[0, 0, -1], [0, -1, 0], [-1, 0, 0]]
    assert model.outputs == {"output": {"offsets": znn_order}}
    assert (np.array(spec.target.offsets).tolist(), spec.target.loss) == (znn_order, {"bce": 1})
    assert [source.raw for source in spec.data.train] == [str(data / "stack2-image.tif")]
    assert [source.labels for source in spec.data.validation] == [str(data / "stack1-label.tif")]
    train = spec.train
    assert (train.steps, train.patch, train.balance) == (150000, (1, 5, 5), "patch")
    assert (train.optimizer.type, train.optimizer.rate, train.optimizer.momentum) == ("znn", 0.01, 0.9)
    assert (train.schedule.decay, train.schedule.factor, train.schedule.every) == ("exponential", 0.997, 100)


def test_znns_isbi_data_set(shared):
    znn = shared / "znn"
    result = translate(znn / "nets/N4_relu.znn", znn / "configs/default.cfg", znn / "configs/isbi2012.spec")
    assert result.spec.graph.squashing("output") == "softmax"
    assert result.spec.target.per_section
    assert [source.raw.rpartition("/")[2] for source in result.spec.data.validation] == ["train-volume.tif"]
    assert "[sample2]: it lacks an image for each input, or labels" in result.net.left_out


def test_a_2d_boundary_net_learns_from_2d_ids(shared, tmp_path, cli):
    znn, data = shared / "znn", shared / "data/isbi2012.h5"
    import_znn(znn / "nets/srini2d.znn", tmp_path / "m", config=znn / "configs/boundary.cfg")
    assert read_model(tmp_path / "m").spec.target.offsets == ((0, -1, 0), (0, 0, -1))
    volumes = "--raw", f"{data}:/raw", "--labels", f"{data}:/labels", "--region", "0:4,0:256,0:256"
    small = "--steps", 1, "--set", "train.patch=1,2,2", "--engine", "direct"
    cli("train", tmp_path / "m", *volumes, *small, "--out", tmp_path / "further")
    assert read_model(tmp_path / "further").digest() != read_model(tmp_path / "m").digest()


def test_a_net_that_sees_several_sections_keeps_its_boundaries_along_z(lab):
    (lab / "net.znn").write_text(NET.replace("size 1,2,1", "size 2,2,1"))
    assert (-1, 0, 0) in translate(lab / "net.znn", lab / "run.cfg").spec.target.offsets


@pytest.mark.parametrize("malis", ["no", "yes"])
def test_an_imported_model_trains_on_and_predicts_as_its_config_says(lab, cli, malis):
    generator = np.random.default_rng(0)
    write_volume(lab / "raw.h5", generator.integers(0, 255, (2, 20, 24), np.uint8))
    write_volume(lab / "labels.h5", generator.integers(0, 4, (2, 5, 6), np.uint8).repeat(4, 1).repeat(4, 2))
    (lab / "run.cfg").write_text(CONFIG + f"is_malis = {malis}\n")
    weights = write_checkpoint(lab / "net.h5", last__momentum_vol=(2, 2, 1, 2, 1))
    cli(
        "import-znn",
        lab / "net.znn",
        "--weights",
        weights,
        "--config",
        lab / "run.cfg",
        "--out",
        lab / "model",
    )
    cli("infer", lab / "model", lab / "raw.h5", lab / "out.h5", "--engine", "direct")
    assert read_volume(lab / "out.h5").shape == (2, 2, 17, 22)  # not mirrored

    cli("train", lab / "model", "--out", lab / "further", "--engine", "direct", "--set", "data.validation=[]")
    before, after = (read_model(lab / name).weights["last/weight"] for name in ("model", "further"))
    assert 0 < (after - before).abs().max() < 10


def test_a_softmax_after_another_activation_is_a_node_of_its_own(lab):
    (lab / "net.znn").write_text(NET.replace("function linear", "function logistics"))
    graph = translate(lab / "net.znn", lab / "run.cfg").spec.graph
    assert (graph.outputs, graph.nodes["output"].activation.type) == (("output_softmax",), "sigmoid")


def test_both_group_layouts_and_both_types(shared, tmp_path):
    source = shared / "znn/checkpoints/srini2d_boundary_float64.h5"
    with h5py.File(source) as stdio, h5py.File(tmp_path / "root.h5", "w") as plain:
        for name, group in stdio[STDIO_GROUP].items():
            for key in group.keys() & {"filters", "biases", "momentum_vol"}:
                plain[f"{name}/{key}"] = group[key][()].astype(np.float32)
        corner = stdio[STDIO_GROUP]["conv1/filters"][0, 3, 0, 2, 5]
        patch = {
            key: stdio[f"processing/znn/train/patch/{key}"][()] for key in ("inputs/input", "props/output")
        }
    for name, weights in (("a", source), ("b", tmp_path / "root.h5")):
        import_znn(shared / "znn/nets/srini2d.znn", tmp_path / name, weights=weights)
    assert read_model(tmp_path / "a").digest() == read_model(tmp_path / "b").digest()
    assert read_model(tmp_path / "a").weights["conv1/weight"][3, 0, 0, 1, 4] == np.float32(corner)
    assert read_extra(tmp_path / "a", "momenta.safetensors") == read_extra(
        tmp_path / "b", "momenta.safetensors"
    )
    output = load_model(tmp_path / "a", engine="direct")(torch.tensor(patch["inputs/input"][None]).float())
    np.testing.assert_allclose(output[0].softmax(0).detach(), patch["props/output"], atol=1e-5)


def test_momenta_are_laid_out_as_the_weights(lab):
    with h5py.File(write_checkpoint(lab / "net.h5"), "a") as file:
        file["first/momentum_vol"] = 2 * file["first/filters"][()]
    import_znn(lab / "net.znn", lab / "model", weights=lab / "net.h5")
    momenta = unpack_tensors(read_extra(lab / "model", "momenta.safetensors"), "momenta")
    torch.testing.assert_close(
        momenta, {"first/weight": 2 * read_model(lab / "model").weights["first/weight"]}
    )


def test_a_checkpoint_with_weights_only_loads(lab, cli):
    result = cli(
        "import-znn", lab / "net.znn", "--weights", write_checkpoint(lab / "net.h5"), "--out", lab / "m"
    )
    assert "Warning" not in result.stderr
    assert read_extra(lab / "m", "momenta.safetensors") is None


@pytest.mark.parametrize("option", ["seeding 0", "load 0"])
def test_layers_that_a_checkpoint_does_not_fill_are_named(lab, cli, option):
    weights = write_checkpoint(
        lab / "net.h5", last__filters=(2, 2, 3, 3, 3), output__biases=None, old__biases=4
    )
    arguments = "import-znn", lab / "net.znn", "--weights", weights, "--out", lab / "m"
    assert (
        '2 x 2 x 3 x 3 x 3 values for "last", where the net needs 2 x 2 x 1 x 2 x 1'
        in cli(*arguments, code=2).stderr
    )
    (lab / "net.znn").write_text(NET.replace("edges last", f"edges last\n{option}"))
    assert "lacks output, which would be untrained; it has old," in cli(*arguments, code=2).stderr
    assert "the weights of last:" in cli(*arguments, "--allow-mismatch").stderr
    model = read_model(lab / "m")
    assert torch.equal(model.weights["last/weight"], Network(model.spec.graph).weight("last"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"last__filters": None}, "lacks last"),
        ({"hidden__biases": None}, "lacks hidden"),
        ({"deeper__filters": (2, 2, 1, 1, 1)}, "has deeper"),
    ],
)
def test_a_checkpoint_with_other_layers_is_refused_unless_the_user_insists(lab, changes, cause):
    whole, weights = write_checkpoint(lab / "whole.h5"), write_checkpoint(lab / "net.h5", **changes)
    with pytest.raises(InputError, match=f"{cause}.*--allow-mismatch"):
        import_znn(lab / "net.znn", lab / "m", weights=weights)
    assert not (lab / "m").exists()
    assert cause in import_znn(lab / "net.znn", lab / "m", weights=weights, allow_mismatch=True)[0]
    import_znn(lab / "net.znn", lab / "whole", weights=whole)
    assert torch.equal(*(read_model(lab / name).weights["first/weight"] for name in ("m", "whole")))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (
            "rectify_linear",
            "tanh",
            '"function" of nodes "nconv1" was rectify_linear in training, and is tanh',
        ),
        ("stride 1,2,2", "stride 1,1,1", '"stride" of edges "pool1" was 1,2,2'),
        ("stride 1,2,2", "", '"stride" of edges "pool1" was 1,2,2'),
        ("size 1,2,2", "size 1,3,3", '"size" of edges "pool1" was 1,2,2'),
        ("forward_logistics", "logistics", None),
        ("stride 1,1,1", "stride 1", None),
    ],
)
def test_a_net_whose_weights_fit_must_also_compute_what_was_trained(shared, tmp_path, old, new, cause):
    text = (shared / "znn/nets/N4_A_even.znn").read_text()
    assert old in text
    (net := tmp_path / "net.znn").write_text(text.replace(old, new, 1))
    with pytest.raises(InputError, match=cause) if cause else contextlib.nullcontext():
        import_znn(net, tmp_path / "m", weights=shared / "znn/checkpoints/n4_affinity.h5")
    assert (tmp_path / "m").exists() == (cause is None)


def test_broken_checkpoints(lab, shared, cli):
    whole = (shared / "znn/checkpoints/srini2d_boundary.h5").read_bytes()
    (lab / "cut.h5").write_bytes(whole[: len(whole) // 2])
    h5py.File(lab / "empty.h5", "w").close()
    with h5py.File(write_checkpoint(lab / "nan.h5"), "a") as file:
        file["last/filters"][0, 0], file["hidden/biases"][1] = np.nan, 1e300
    for name, message in [
        ("cut.h5", "is cut short or damaged"),
        ("run.cfg", "is not an HDF5 file"),
        ("absent.h5", "is not a file"),
        ("empty.h5", "has none of the net's layers"),
        ("nan.h5", "NaN or infinite values in last, hidden"),
    ]:
        assert (
            message
            in cli("import-znn", lab / "net.znn", "--weights", lab / name, "--out", lab / "m", code=2).stderr
        )
    assert not (lab / "m").exists()


def test_the_command_can_be_repeated(lab, cli):
    arguments = "import-znn", lab / "net.znn", "--out", lab / "m"
    cli(*arguments)
    assert "already imported" in cli(*arguments).stderr
    (lab / "net.znn").write_text(NET.replace("1,2,3", "1,3,3").replace("eta 0.5", "fft 1"))
    assert "--overwrite" in cli(*arguments, code=2).stderr
    assert '"fft" of first' in cli(*arguments, "--overwrite").stderr
    assert json.loads(read_extra(lab / "m", "import.json"))["left_out"][0].startswith('"fft" of first')
    assert "is a file" in cli("import-znn", lab / "net.znn", "--out", lab / "run.cfg", code=2).stderr


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("net.znn", "input hidden", "input hiden", r'net.znn:24: .* Did you mean "hidden"'),
        ("net.znn", "output hidden", "output hiden", r'net.znn:13: .* Did you mean "hidden"'),
        ("net.znn", "tanh", "tahn", r'net.znn:17: .* Did you mean "tanh"'),
        ("net.znn", "size 1,2,1\n", "", r'net.znn:21: edges "last" has no "size"'),
        ("net.znn", "size 1,2,1", "size 1,2", r"net.znn:23: .* is not a size"),
        ("net.znn", "size 2", "size two", r"net.znn:19: .* whole number"),
        ("net.znn", "edges last", "edges first", r"net.znn:21: .* repeats the name of line 5"),
        ("net.znn", "eta 0.5", "eta -1", r"net.znn:11: "),
        ("net.znn", "output hidden", "output output", r'net.znn:15: No edge leads to "hidden"'),
        ("run.cfg", "eta = 0.02", "eta = 0,02", r"run.cfg:7: .* one number"),
        ("run.cfg", "momentum = 0.9", "momentum = 9", r"run.cfg:8: .* less than 1"),
        ("run.cfg", "boundary", "affinity", r"run.cfg:3: .* has 2 channels"),
        ("run.cfg", "eta = 0.02", "eta = 1\nETA = 2", r'run.cfg:8: "eta" is given twice'),
        ("run.cfg", "[parameters]\n", "", r"run.cfg:1: Expected"),
        ("data.spec", "standard3D", "standard4D", r"data.spec:3: .* Did you mean"),
        ("data.spec", "input = 1", "input = 7", r"data.spec:8: .* There is no \[image7\]"),
    ],
)
def test_faults_are_named_by_line(lab, name, old, new, message):
    (lab / name).write_text(FILES[name].replace(old, new, 1))
    with pytest.raises(InputError, match=message):
        translate(lab / "net.znn", lab / "run.cfg")


def test_files_as_people_save_them(lab):
    clean = dump_spec(translate(lab / "net.znn", lab / "run.cfg").spec)
    for name, text in FILES.items():
        retyped = text.replace("conv", "CONV").replace("1,2,3", "1, 2, 3  # z,y,x").replace("size ", "size\t")
        (lab / name).write_bytes(("\ufeff# a note\n" + retyped).replace("\n", " \r\n").encode())
    assert dump_spec(translate(lab / "net.znn", lab / "run.cfg").spec) == clean


@pytest.mark.parametrize("name", FILES)
def test_damaged_files_give_only_clean_errors(lab, name):
    generator, outcomes, text = random.Random(0), set(), FILES[name]
    scraps = [*"[]=:,-#%~@\n\t 019.", "", "nan", "1e999", "9" * 30, "\x00", "é", "\nnodes ", "\nedges x\n"]
    for _ in range(120):
        start = generator.randrange(len(text))
        (lab / name).write_text(
            text[:start] + generator.choice(scraps) + text[start + generator.randrange(8) :]
        )
        try:
            outcomes.add(translate(lab / "net.znn", lab / "run.cfg").spec.name)
        except InputError:
            outcomes.add("refused")
    assert outcomes == {"net", "refused"}


@pytest.mark.parametrize("name", ["spec.yaml", "import.json", "momenta.safetensors", "model.json"])
def test_the_model_replaces_no_input_and_no_file_of_the_user(lab, name):
    (theirs := lab / name).write_text(NET)
    for net in (lab / "net.znn", theirs):
        with pytest.raises(InputError, match="replace"):
            import_znn(net, lab, overwrite=True)
    assert theirs.read_text() == NET


def test_grey_values_are_refused_unless_something_says_how_to_scale_them(lab, cli, monkeypatch):
    monkeypatch.chdir(lab)
    raw = np.random.default_rng(0).integers(0, 256, (2, 20, 24), np.uint8)
    write_volume("raw.h5", raw)
    write_volume("scaled.h5", ((raw - raw.mean()) / raw.std()).astype(np.float32))
    import_znn("net.znn", "bare")
    refusal = cli("infer", "bare", "raw.h5", "a.h5", "--engine", "direct", code=2).stderr
    assert "--config" in refusal and "--normalize none" in refusal
    cli("infer", "bare", "raw.h5", "a.h5", "--engine", "direct", "--normalize", "none")
    cli("infer", "bare", "scaled.h5", "b.h5", "--engine", "direct")

    (lab / "data.spec").write_text(DATASET.replace("standard3D", "none"))
    import_znn("net.znn", "stated", config="run.cfg")
    cli("infer", "stated", "raw.h5", "c.h5", "--engine", "direct")
