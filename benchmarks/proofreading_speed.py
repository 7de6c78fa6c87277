"""How quickly a project of a million fragments opens and answers.

    python benchmarks/proofreading_speed.py AFFINITIES TRUTH FOLDER

The graph in FOLDER is that of real AFFINITIES, repeated along z. Its 20 largest segments run through all
copies, as neurons run through a large volume. It has no voxels, which neither opening nor answering reads.
"""

import argparse
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from proofreading import Case

from volnet.kernels.graph.pairs import MARK, POSITION_BITS, combine
from volnet.proofreading.folder import ANSWERS, GRAPH, is_project
from volnet.proofreading.graph import best_of
from volnet.proofreading.project import Project
from volnet.proofreading.starting import make_graph

LONG_SEGMENTS = 20


def repeat(case: Case, folder: Path, fragments: int) -> None:
    small = case.project
    graph, (depth, *section) = small.graph, small.record.shape
    count, highest, rows = len(graph.sizes) - 1, int(graph.segments.max()), graph.contacts.table()
    copies = np.arange(-(-fragments // count))[:, None]
    long = np.argsort(-np.bincount(graph.segments, graph.sizes))[:LONG_SEGMENTS]
    segments = graph.segments[1:] + highest * copies * ~np.isin(graph.segments[1:], [0, *long])
    steps = np.array([count, count, 0, 0, 0])
    steps[MARK] = -np.prod(small.record.shape)  # marks count positions backwards
    ends = best_of(graph.segments, graph.sizes, highest + 1)[long]
    bridges = np.array([[end, end + count, 100, (256 << POSITION_BITS) - 1, 100 * 230] for end in ends])
    parts = rows + steps * copies[..., None], bridges + steps * copies[:-1, None]
    rows = combine(np.concatenate([part.reshape(-1, 5) for part in parts]))
    sizes = np.append(0, np.tile(graph.sizes[1:], len(copies)))
    started = time.process_time()
    graph = make_graph(
        sizes, np.unique(np.append(0, segments), return_inverse=True)[1], rows, small.record.favour
    )
    print(f"Making the trees took {time.process_time() - started:.1f} s.")
    runs_on = np.isin(case.true_ids[1:], case.true_ids[ends])
    true_ids = case.true_ids[1:] + (case.true_ids.max() + 1) * copies * ~runs_on
    np.save(folder / "true_ids.npy", np.append(0, true_ids))
    graph.save(folder / GRAPH)
    replace(small.record, shape=(depth * len(copies), *section)).write(folder)


def seconds_to_open(folder: Path) -> float:
    """The whole command, up to its first question."""
    started = time.perf_counter()
    command = Path(sys.executable).with_name("volnet"), "proofread", folder, "--list", "1"
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


def time_answers(project: Project, true_ids: np.ndarray, count: int) -> None:
    """Each is what the page does: the answer, the next question and its sides, and the progress."""
    (question,), seconds = project.questions(), []
    for _ in range(count):
        started = time.perf_counter()
        project.answer(question.a, question.b, true_ids[question.a] == true_ids[question.b])
        (question,) = project.questions()
        project.sides(question.a, question.b), project.progress()
        seconds.append(time.perf_counter() - started)
    median, high, most = np.percentile(seconds, [50, 95, 100])
    print(f"  {count} more answers: median {median:.3f} s, 95% within {high:.3f} s, at most {most:.3f} s")
    started = time.perf_counter()
    project.undo(), project.questions()
    print(f"  an undo: {time.perf_counter() - started:.3f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("affinities")
    parser.add_argument("truth", metavar="truth[#region]")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fragments", type=int, default=10**6)
    parser.add_argument("--answers", type=int, default=100)
    arguments = parser.parse_args()
    if not is_project(folder := arguments.folder):
        repeat(Case(folder / "small", arguments.affinities, arguments.truth), folder, arguments.fragments)
    (folder / ANSWERS).write_text("a,b,same\n")
    project, true_ids = Project(folder), np.load(folder / "true_ids.npy")
    print(f"{len(project.sizes) - 1} fragments and {len(project.graph.contacts.a)} contacts.")
    print(f"The largest segment has {np.bincount(project.segments).max()} fragments.")
    for earlier in (0, 3000):
        with (folder / ANSWERS).open("a") as file:
            for a, b, *_ in project.questions(earlier):
                print(a, b, int(true_ids[a] == true_ids[b]), sep=",", file=file)
        project.refresh()
        print(f"With {len(project.answers)} answers it opens in {seconds_to_open(folder):.1f} s.")
        time_answers(project, true_ids, arguments.answers)


if __name__ == "__main__":
    main()
