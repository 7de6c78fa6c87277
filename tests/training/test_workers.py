"""What several workers compute. Here they are threads with real sockets; test_launch.py has processes."""

import contextlib
import dataclasses
import itertools
import logging
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from ports import assert_turned_away

import volnet
from volnet.errors import Interrupted
from volnet.files.keys import ensure_key
from volnet.network.build import build_network
from volnet.network.model import unpack_tensors
from volnet.network.runtime import Runtime
from volnet.spec.load import load_spec
from volnet.training import dataset, job, loop
from volnet.training.checkpoint import split_state
from volnet.training.distributed.exchange import Compress
from volnet.training.distributed.launch import connect
from volnet.training.distributed.rendezvous import LOOPBACK, Rendezvous, WorkerLost, listen, messages
from volnet.training.distributed.world import World, find_world
from volnet.training.learner import Learner
from volnet.volumes import View

CPU = Runtime("direct", "cpu", threads=1)
NET = {"unet": {"widths": [4, 6], "convs": 1, "padding": "same", "norm": "none"}}
EXCHANGES = ["allreduce", "compress", {"type": "average", "every": 3}]


@pytest.fixture
def join(tmp_path):
    """Make a new group's rendezvous, and return the function that joins it."""
    key = ensure_key(tmp_path / "key.pem")

    def place(size):
        port = (server := listen(local=True)).getsockname()[1]

        def joining(rank):
            own = Rendezvous(World(rank, size, rank, size), key)
            return connect(own, lambda: own.join(LOOPBACK, lambda: port) if rank else own.host(server), CPU)

        return joining

    return place


@pytest.fixture
def on_each(join):
    """Call a function with each worker's group, and return the futures."""

    def run(size, work):
        def worker(rank, joining=join(size)):  # noqa: B008
            with joining(rank) as group:
                return work(group)

        with ThreadPoolExecutor(size) as pool:
            return [pool.submit(worker, rank) for rank in range(size)]

    return run


@pytest.fixture(autouse=True)
def workers_are_threads(monkeypatch, join):
    @contextlib.contextmanager
    def local_group(world, runtime):
        def run(rank, joining):
            with contextlib.suppress(volnet.VolnetError, Interrupted), joining(rank) as group:
                job._train(group, runtime, group.broadcast())

        joining = join(world.size)
        with ThreadPoolExecutor(world.size) as pool:
            others = [pool.submit(run, rank, joining) for rank in range(1, world.size)]
            with joining(0) as group:
                yield group
            for other in others:
                other.result()

    monkeypatch.setattr(job, "local_group", local_group)
    monkeypatch.setattr(Learner, "_seeded", lambda *_: contextlib.nullcontext())  # they share one generator


def checkpoint(folder):
    return unpack_tensors((folder / "training.safetensors").read_bytes(), folder)


def stop_after(step):
    def progress(update):
        if update.task == "Training" and round(update.done) == step:
            signal.raise_signal(signal.SIGINT)

    return progress


@pytest.mark.parametrize(
    "workers, settings",
    [
        (
            2,
            {
                "loss": {"bce": 1, "dice": 1, "zalis": 0.5},
                "optimizer": {"type": "sgd", "rate": 0.1},
                "clip": 0,
            },
        ),
        (3, {"loss": "square", "optimizer": "znn", "clip": 0.01}),
        (2, {"optimizer": "adamw"}),
    ],
)
def test_allreduce_is_one_worker_with_everyones_patches(
    write_spec, train, read_log, tissue, tmp_path, workers, settings
):
    mask = np.zeros(tissue[1].shape, np.uint8)
    mask[:, :, :20] = mask[3::8, 3::8, 30:] = 1  # so that patches have very unequal numbers of labels
    spec = write_spec(network=NET, mask=mask, train=settings | {"steps": 5})
    train(spec, "several", workers=workers, overrides=["train.batch=2"])
    train(spec, "one", overrides=[f"train.batch={2 * workers}"])
    torch.testing.assert_close(
        *map(checkpoint, (tmp_path / "several", tmp_path / "one")), rtol=1e-4, atol=2e-6
    )
    for several, one in zip(read_log("several"), read_log("one"), strict=True):
        assert several["losses"] == pytest.approx(one["losses"], rel=1e-4)


def test_averaging_every_step_of_plain_descent_is_allreduce(write_spec, train, tmp_path):
    settings = {"optimizer": {"type": "znn", "rate": 0.05}, "clip": 0, "validate_every": 100}
    spec, weights = write_spec(network=NET, train=settings), []
    for name, exchange in enumerate(["allreduce", "{type: average, every: 1}", "{type: average, every: 3}"]):
        train(spec, str(name), workers=2, overrides=[f"train.exchange={exchange}"])
        state = sorted(checkpoint(tmp_path / str(name)).items())
        weights.append(torch.cat([value.ravel() for key, value in state if key.startswith("weights/")]))
    exact, often, seldom = weights
    assert (often - exact).abs().max() < 1e-6 < (seldom - exact).abs().max()


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_workers_hold_the_same_weights_when_they_have_synchronized(
    write_spec, make_sampler, on_each, exchange
):
    path = write_spec(train={"exchange": exchange})
    spec, sampler = load_spec(path), make_sampler(path)[0]

    def work(group):
        learner = Learner(build_network(spec.graph, CPU), sampler.objectives, spec.train, group)
        for step in range(3):
            learner.step(sampler.draw(3 * step + group.rank), step, 1)
        learner.exchange.synchronize(learner.trainable)
        return dict(learner.network.named_parameters())

    first, *others = (each.result() for each in on_each(3, work))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_what_was_sent_plus_the_residuals_is_what_went_in(on_each):
    shapes = {"kernel": (5, 3, 1, 3, 7), "bias": (1,)}

    def work(group):
        exchange, random = Compress(group), torch.Generator().manual_seed(group.rank)
        went_in, weights = ({key: torch.zeros(shape) for key, shape in shapes.items()} for _ in range(2))
        if group.rank:  # another engine, with other strides
            weights["kernel"] = weights["kernel"].contiguous(memory_format=torch.channels_last_3d)

        def step():
            for key, shape in shapes.items():
                went_in[key] += (change := torch.randn(shape, generator=random))
                weights[key] += change

        for _ in range(20):
            exchange.update(weights, step)
        return went_in, weights, exchange.residuals

    went_in, came_out, residuals = zip(*(each.result() for each in on_each(3, work)), strict=True)
    assert residuals[0]["kernel"].any()
    for key in shapes:
        late, given = sum(each[key] for each in residuals), sum(each[key] for each in went_in)
        torch.testing.assert_close(3 * came_out[0][key] + late, given, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "exchange, private", list(zip(EXCHANGES, [[], ["optimizer", "residual"], ["optimizer"]], strict=True))
)
def test_an_interrupted_run_resumes_to_the_same_bits(
    write_spec, train, read_log, tmp_path, exchange, private
):
    spec = write_spec(train={"steps": 8, "validate_every": 7, "exchange": exchange}, data={"holdout": 0.2})
    whole = train(spec, "whole", workers=3)
    with pytest.raises(Interrupted, match=f"after step {3 if private == ['optimizer'] else 2}"):
        train(spec, workers=3, progress=stop_after(2))
    assert train(spec, workers=3)["validation"] == whole["validation"]
    state = checkpoint(tmp_path / "run")
    torch.testing.assert_close(state, checkpoint(tmp_path / "whole"), rtol=0, atol=0)
    assert [entry["loss"] for entry in read_log()] == [entry["loss"] for entry in read_log("whole")]
    own = {tuple(key.split("/")[:2]) for key in state if key.startswith("worker")}
    assert own == set(itertools.product(["worker1", "worker2"], private))


@pytest.mark.parametrize("exchange", EXCHANGES[1:])
def test_a_run_resumes_on_any_number_of_workers(write_spec, train, read_log, caplog, exchange):
    caplog.set_level(logging.INFO, "volnet")
    spec = write_spec(train={"exchange": exchange, "validate_every": 100})
    for steps, workers in enumerate((2, 3, 1, 2), 1):
        train(spec, steps=2 * steps, workers=workers)
    assert [entry["step"] for entry in read_log()] == list(range(1, 9))
    assert "from 3 to 1" in caplog.text


def test_another_number_of_workers_keeps_the_mean_residual():
    saved = {"weights/w": 7.0, "residual/w": 1.0, "worker1/residual/w": 2.0, "worker2/residual/w": 6.0}
    saved = {key: torch.tensor(value) for key, value in saved.items()}
    assert [state["residual/w"] for state in split_state(saved, 3, 3)] == [1, 2, 6]
    assert split_state(saved, 3, 2) == [{"weights/w": 7, "residual/w": 3}] * 2


def test_workers_start_from_a_model_that_only_the_first_reads(write_spec, train, tmp_path):
    train(write_spec(network=NET), "first", seed=5)
    spec = write_spec(network=NET, train={"start_from": "first", "optimizer": "sgd", "steps": 2})
    train(spec, "two", workers=2)
    train(spec, "one", overrides=["train.batch=2"])
    torch.testing.assert_close(checkpoint(tmp_path / "two"), checkpoint(tmp_path / "one"))


@pytest.mark.parametrize("exchange, steps", list(zip(EXCHANGES, [5, 5, 6], strict=True)))
def test_workers_with_unlike_clocks_end_their_minutes_together(
    write_spec, train, monkeypatch, exchange, steps
):
    own, step = threading.local(), Learner.step

    def slow_step(learner, *args):
        own.now = getattr(own, "now", 1) + (10, 20)[learner.group.rank]
        return step(learner, *args)

    monkeypatch.setattr(Learner, "step", slow_step)
    monkeypatch.setattr(loop, "time", type("Clock", (), {"monotonic": lambda: getattr(own, "now", 1)}))
    assert train(write_spec(train={"exchange": exchange}), minutes=1, workers=2)["steps"] == steps


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_one_workers_divergence_ends_the_run_with_its_cause(
    write_spec, train, monkeypatch, tmp_path, exchange
):
    losses = Learner.losses

    def spoilt(learner, batch, step):
        factor = torch.nan if (learner.group.rank, step) == (2, 1) else 1
        return {name: loss * factor for name, loss in losses(learner, batch, step).items()}

    monkeypatch.setattr(Learner, "losses", spoilt)
    with pytest.raises(
        volnet.VolnetError, match=r'In worker 2: Training diverged after step 1: the loss "bce"'
    ):
        train(write_spec(train={"exchange": exchange, "validate_every": 100}), workers=3)
    assert all(value.isfinite().all() for value in checkpoint(tmp_path / "run").values())


def test_a_worker_that_leaves_is_missed_by_all(on_each):
    def work(group):
        if group.rank == 2:
            raise KeyboardInterrupt
        group.all_reduce(torch.ones(3))

    first, second, _ = (each.exception() for each in on_each(3, work))
    assert isinstance(first, WorkerLost)
    assert isinstance(second, WorkerLost)
    assert "worker 2" in str(first)


def test_a_worker_that_never_joins_is_named(join, monkeypatch):
    monkeypatch.setattr("volnet.training.distributed.rendezvous._SECONDS_TO_JOIN", 0.05)
    joining = join(2)
    for rank in (0, 1):
        with pytest.raises(WorkerLost, match=f"did not join in time: {1 - rank}"), joining(rank):
            pass


def test_only_a_worker_with_the_key_is_admitted(tmp_path):
    keys, server = [ensure_key(tmp_path / name) for name in ("first.pem", "other.pem")], listen(local=True)
    address = server.getsockname()
    first, other = (Rendezvous(World(rank, 2), key) for rank, key in enumerate(keys))
    with ThreadPoolExecutor(1) as thread:
        hosting = thread.submit(first.host, server)
        try:
            assert_turned_away(address)
            with pytest.raises(volnet.InputError, match=r"another key than .*other\.pem\. Copy"):
                other.join(LOOPBACK, lambda: address[1])
            assert not hosting.done()
        finally:
            shutil.copy(*keys)
            rings = [other.join(LOOPBACK, lambda: address[1]), hosting.result()]
    for ring in rings:
        with ring.incoming, ring.outgoing:
            assert len(ring.hosts) == 2
    assert server.fileno() == -1


def test_processes_agree_on_a_new_key_and_refuse_one_that_others_can_read(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        made = set(
            pool.map(lambda path: ensure_key(path).read_bytes(), [key := tmp_path / "new/key.pem"] * 8)
        )
    assert len(made) == 1 and list(key.parent.iterdir()) == [key]
    key.chmod(0o644)
    with pytest.raises(volnet.InputError, match="chmod 600"):
        ensure_key(key)
    key.chmod(0o600)
    assert {ensure_key(key).read_bytes()} == made
    key.write_text("notes")
    with pytest.raises(volnet.InputError, match="Set VOLNET_KEY"):
        ensure_key(key)
    assert key.read_text() == "notes"


@pytest.mark.parametrize("size", [2, 3, 5])
def test_sums_and_gathers_of_any_length_reach_every_worker(on_each, size):
    lengths = [1, 4, 2_000_003]  # fewer values than workers, and more than the sockets' buffers hold

    def work(group):
        sums = [group.all_reduce(torch.arange(length) * (group.rank + 1)) for length in lengths]
        assert group.gather(group.rank) == ([] if group.rank else list(range(1, size)))
        assert (
            group.broadcast(f"from {group.rank} \udcff") == "from 0 \udcff"
        )  # as in a path that is not UTF-8
        return sums, group.all_gather(bytes([group.rank]) * group.rank)

    for sums, gathered in (each.result() for each in on_each(size, work)):
        assert gathered == [bytes([rank]) * rank for rank in range(size)]
        for total, length in zip(sums, lengths, strict=True):
            assert torch.equal(total, torch.arange(length) * sum(range(size + 1)))


def test_workers_with_other_voxels_are_refused_and_a_copy_is_not(write_spec, train, tmp_path, monkeypatch):
    spec, open_stacks, identity = write_spec(), dataset.open_stacks, View.identity
    # As with copies of large files, which have other times.
    monkeypatch.setattr(View, "identity", lambda view: identity(view) + threading.current_thread().name)
    assert train(spec, "copy", workers=2)["steps"] == 4

    def with_one_other_voxel(*args):
        first, *rest = open_stacks(*args)
        if threading.current_thread() is not threading.main_thread():
            image = first.images["input"]

            def read(box):
                values = image.read(box).copy()
                values[..., -1, -1, -1] += 1
                return values

            first = dataclasses.replace(first, images={"input": View(image, image.info, read)})
        return [first, *rest]

    monkeypatch.setattr(dataset, "open_stacks", with_one_other_voxel)
    with pytest.raises(volnet.InputError, match=r"raw.* is not the same for worker 1.*DIFFERENT_DATA=1"):
        train(spec, workers=2)
    assert not (tmp_path / "run").exists()
    monkeypatch.setenv("VOLNET_DIFFERENT_DATA", "1")
    assert train(spec, workers=2)["steps"] == 4


def test_a_busy_worker_keeps_sending(on_each, monkeypatch):
    monkeypatch.setattr("volnet.training.distributed.group._SECONDS_IDLE", 0.01)
    heard = threading.Semaphore(0)

    def counted(connection):
        for message in messages(connection):
            if message is None and threading.current_thread() in waiting:
                heard.release()
            yield message

    def work(group):
        if group.rank == 1:
            waiting.append(threading.current_thread())
        else:  # busy until the other has heard from it five times
            assert all(heard.acquire(timeout=60) for _ in range(5))
        return group.all_gather(7 - group.rank)

    waiting = []
    monkeypatch.setattr("volnet.training.distributed.group.messages", counted)
    assert [each.result() for each in on_each(2, work)] == [[7, 6]] * 2


def test_workers_divide_the_cores_and_take_the_gpus_in_turn(monkeypatch):
    monkeypatch.setattr("volnet.training.distributed.world.usable_cores", lambda: 9)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert find_world(None).share(Runtime()) == Runtime()
    assert World(3, 4, 1, 2).share(Runtime(device="cuda")) == Runtime(device="cuda:1", threads=4)
    assert World(3, 4).share(Runtime(device="cuda:1", threads=2)) == Runtime(device="cuda:1", threads=2)
    assert [World(rank, 3, rank, 3).device("cuda").index for rank in range(3)] == [0, 1, 0]
    assert [World(rank, 2, rank, 2).device("cuda:1").index for rank in range(2)] == [1, 1]


@pytest.mark.parametrize(
    "variables, workers, message",
    [
        ({"WORLD_SIZE": "1"}, 0, "1 or more"),
        ({"WORLD_SIZE": "1"}, 1.5, "whole number"),
        ({}, 2, "Leave out --workers"),
        ({"RANK": "2"}, None, "below WORLD_SIZE"),
        ({"WORLD_SIZE": "two"}, None, 'WORLD_SIZE is "two"'),
        ({"MASTER_PORT": "70000"}, None, "1 to 65535"),
        ({"VOLNET_WORKER_TIMEOUT": "nan"}, None, "number of seconds"),
    ],
)
def test_bad_settings_are_refused_before_any_connection(monkeypatch, variables, workers, message):
    monkeypatch.setattr(
        "volnet.training.distributed.launch.connect", lambda *_, **__: pytest.fail("It tried to connect.")
    )
    launcher = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for name, value in (launcher | variables).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(volnet.InputError, match=message):
        volnet.train("unet", workers=workers)
