"""A seeded fuzz of the parsers that we wrote. Whatever comes in, only an InputError may come out."""

import contextlib
import random
import re
import struct
from pathlib import Path

import numpy as np
import pytest

from volnet import InputError, read_volume, write_volume
from volnet.spec.znn.translate import translate
from volnet.volumes import output_format, parse_name, relative_name

WORDS = [
    "",
    "0",
    "-1",
    "1e999",
    "nan",
    "9" * 30,
    "1,2",
    "1,,3",
    "0,0,0",
    "1-",
    "3-1",
    "é",
    "²",
    "\0",
    "%(x)s",
    "[",
    "=",
    "#",
    "\n",
    "\t",
    "yes",
    "conv",
    "input",
    "../",
]


def mutated(text, rng):
    """A few edits to a file's words and lines, and now and then to its bytes."""
    for _ in range(rng.randint(1, 3)):
        parts = text.splitlines(keepends=True) if rng.random() < 0.4 else re.split(r"(\s+)", text)
        places = [at for at, part in enumerate(parts) if part.strip()]
        at = rng.choice(places)
        parts[at] = rng.choice(
            ["", parts[at] * 2, parts[rng.choice(places)], rng.choice(WORDS), rng.choice(WORDS)]
        )
        text = "".join(parts)
    data = text.encode()
    cut = rng.randrange(len(data))
    return rng.choice([data] * 8 + [data[:cut], data[:cut] + rng.randbytes(3) + data[cut:]])


def outcomes(attempts):
    """Run each attempt. Both outcomes must occur, or the fuzz is reaching nothing."""
    seen = set()
    for about, attempt in attempts:
        try:
            attempt()
            seen.add("read")
        except InputError:
            seen.add("refused")
        except Exception as error:
            error.add_note(f"on {about!r}")
            raise
    return seen


def test_size_files():
    rng = random.Random(0)
    Path("v.raw").write_bytes(bytes(48))

    def attempts():
        for _ in range(600):
            sizes = rng.choices(
                [0, 1, 1, 2, 2, 3, 4, 6, 2**31, 2**32 - 1], k=rng.choice([0, 2, 3, 3, 4, 4, 5])
            )
            data = rng.choice(
                [struct.pack(f"<{len(sizes)}I", *sizes)] * 3 + [rng.randbytes(rng.randrange(20))]
            )
            Path("v.raw.size").write_bytes(data)
            yield data, lambda: read_volume("v.raw")

    assert outcomes(attempts()) == {"read", "refused"}


def test_volume_names():
    rng = random.Random(0)
    for name in ("v.h5:/a", "v.zarr", "v.raw", "s"):
        write_volume(name, np.ones((2, 3, 4, 5), "uint8"))
    starts = [
        "v.h5",
        "v.zarr",
        "v.raw",
        "s",
        "x.h5",
        "zarr://v.zarr",
        "n5://s",
        "precomputed://v.h5",
        "x",
        "C:",
        "~x",
    ]
    pieces = [
        *":/@=*?[].\\ ,-0139acé²\0\n\ud800\udcff",
        ":/",
        "@c=",
        "://",
        ":/a",
        ".size",
        ".tif",
        ".n5",
        "x" * 300,
    ]

    def attempts():
        for _ in range(1500):
            name = rng.choice(starts) + "".join(rng.choices(pieces, k=rng.randrange(5)))
            yield name, lambda name=name: output_format(relative_name(name, "."))
            yield name, lambda name=name: parse_name(f"s3://{name}")
            with contextlib.suppress(InputError):
                if not parse_name(name).remote:  # no address is ever opened here
                    yield name, lambda name=name: read_volume(name)

    assert outcomes(attempts()) == {"read", "refused"}


def without_comments(path):
    return re.sub(r"(?m)^\s*#.*\n", "", path.read_text())


def test_znn_nets(shared):
    rng = random.Random(0)
    texts = [
        without_comments(shared / f"znn/nets/{name}.znn") for name in ("srini2d", "N4_relu", "hd2d_strided")
    ]

    def attempts():
        for _ in range(400):
            Path("net.znn").write_bytes(data := mutated(rng.choice(texts), rng))
            yield data, lambda: translate(Path("net.znn"))

    assert outcomes(attempts()) == {"read", "refused"}


@pytest.mark.parametrize("fuzzed", ["boundary.cfg", "test.spec"])
def test_znn_configs(shared, fuzzed):
    rng = random.Random(0)
    texts = {name: without_comments(shared / "znn/configs" / name) for name in ("boundary.cfg", "test.spec")}
    for name, text in texts.items():
        Path(name).write_text(text)

    def attempts():
        for _ in range(150):
            Path(fuzzed).write_bytes(data := mutated(texts[fuzzed], rng))
            yield (
                data,
                lambda: translate(shared / "znn/nets/srini2d.znn", Path("boundary.cfg"), Path("test.spec")),
            )

    assert outcomes(attempts()) == {"read", "refused"}
