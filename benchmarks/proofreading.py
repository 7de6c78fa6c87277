"""What answers from the truth do to VOI, in the ranking's order and closest to the threshold first.

    python benchmarks/proofreading.py FOLDER --case FIB-25 affinities.h5 fib25.h5:/test/labels --plot
    curves.png

An answer compares the true ids that its two fragments overlap most. The gap is the VOI between the default
labels and those in which each fragment has that id.
"""

import argparse
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

import volnet
from volnet.kernels.graph.merging import Rule, score_contacts
from volnet.kernels.graph.pairs import combine
from volnet.metrics.scores import Overlap, count_overlap, surprise
from volnet.proofreading.forest import Forest
from volnet.proofreading.learning import learned_joins
from volnet.proofreading.project import Project
from volnet.segmentation.regions import renamed

ANSWERS = 100


class Case:
    """A new project, and its truth. Truth 0 is ignored."""

    def __init__(self, folder: Path, affinities: str, truth: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        volnet.proofread(folder, affinities=affinities, list=0)
        self.project = Project(folder)
        name, _, region = truth.partition("#")
        self.fragments, self.truth = map(
            np.asarray,
            (volnet.read_volume(self.project.fragments), volnet.read_volume(name, region=region or None)),
        )
        self.overlap = overlap = count_overlap(self.fragments, self.truth).labelled()
        count = len(self.project.sizes)
        entries = overlap.voxels.astype(float), (overlap.prediction, overlap.objects)
        self.voxels = sparse.csr_array(entries, (count, overlap.objects.max() + 1))
        unlabelled = self.voxels.shape[1] + np.arange(count)
        self.true_ids = np.where(self.voxels.sum(axis=1) > 0, self.voxels.argmax(axis=1), unlabelled)
        self.default, self.perfect = voi(overlap, self.project.segments), voi(overlap, self.true_ids)

    def removed(self, segments: np.ndarray) -> float:
        return (self.default - voi(self.overlap, segments)) / (self.default - self.perfect)

    def same(self, a: int, b: int) -> bool:
        return bool(self.true_ids[a] == self.true_ids[b])

    def reachable(self) -> float:
        """The share of the gap that goes if only the fragments of an object that touch are joined."""
        contacts = self.project.graph.contacts
        same = self.true_ids[contacts.a] == self.true_ids[contacts.b]
        links = sparse.coo_array(
            (np.ones(same.sum()), (contacts.a[same], contacts.b[same])), (len(self.true_ids),) * 2
        )
        return self.removed(csgraph.connected_components(links, directed=False)[1])

    def restart(self) -> None:
        (self.project.folder / "answers.csv").write_text("a,b,same\n")
        self.project.refresh()


def voi(overlap: Overlap, segments: np.ndarray) -> float:
    table = overlap.merged(segments)
    return float(surprise(table, table.objects).sum() + surprise(table, table.segments).sum())


def ranked(case: Case) -> Iterator[float]:
    """The share of the gap that is gone after each answer."""
    case.restart()
    project, share = case.project, 0.0
    while questions := project.questions():
        (question,) = questions
        project.answer(question.a, question.b, same := case.same(question.a, question.b))
        share = share if same == question.joined else case.removed(project.segments)
        yield share


def closest_first(case: Case) -> Iterator[float]:
    """The same for the merges made and not made, by their score's distance from the threshold.

    It has the ranking's other advantages: it names the largest fragments, and skips what the answers imply.
    """
    graph, record, forest = case.project.graph, case.project.record, Forest(case.project.graph)
    tree, rule, rows = graph.tree, Rule(favour=float(record.favour)), graph.contacts.table()
    between, apart = renamed(rows, graph.segments)
    between[:, 3] = np.flatnonzero(apart) + 1  # so that pooling keeps one row of each pair
    pooled = combine(between)
    splits = score_contacts(pooled, np.bincount(graph.segments, graph.sizes).astype(np.int64), rule)
    linked = np.flatnonzero(tree.parent)
    mean, boost = tree.mean[linked], np.sqrt(record.favour / tree.small[linked])
    scores = np.concatenate([splits, mean * (1 + boost) / (1 + mean * boost)])
    contacts = np.concatenate([pooled[:, 3] - 1, tree.contact[linked]])
    share = 0.0
    for pair in rows[contacts[np.argsort(abs(scores - record.threshold), kind="stable")], :2]:
        (a, b), before = pair, forest.segments.copy()
        child = a if forest.parent[a] == b else b if forest.parent[b] == a else 0
        joined = before[a] == before[b]
        if forest.are_apart(before[[a]], before[[b]])[0] or (joined and not (child and forest.link[child])):
            continue
        ((a, b),) = forest.representatives(pair[None])
        forest.follow(np.append(forest.answers, [[a, b, case.same(a, b)]], axis=0))
        share = share if np.array_equal(before, forest.segments) else case.removed(forest.segments)
        yield share


def learning(case: Case) -> list[tuple[float, float]]:
    """For each half along x, its VOI without and with --learn, after answers in the other half alone."""
    project, middle, found = case.project, case.truth.shape[2] // 2, []
    for answered_left in (True, False):
        case.restart()
        while len(project.answers) < ANSWERS:
            asked = (each for count in 8 ** np.arange(1, 8) for each in project.questions(count))
            a, b, *_ = next(each for each in asked if (each.position[2] < middle) == answered_left)
            project.answer(a, b, case.same(a, b))
        half = np.s_[..., middle:] if answered_left else np.s_[..., :middle]
        overlap = count_overlap(
            *map(np.ascontiguousarray, (case.fragments[half], case.truth[half]))
        ).labelled()
        joins = learned_joins(project.forest, project.record, project.checked())
        learned = project.forest.with_answers(np.concatenate([project.standing, joins]))
        found.append((voi(overlap, project.segments), voi(overlap, learned)))
    return found


def take(shares: Iterator[float], least: int, most: int, goal: float) -> np.ndarray:
    """From no answer on, until the goal is reached."""
    curve = [0.0]
    for share in shares:
        curve.append(share)
        if len(curve) > most or (len(curve) > least and max(curve) >= goal):
            break
    return np.array(curve)


def needed(curve: np.ndarray, goal: float) -> str:
    return str(np.argmax(curve >= goal)) if curve.max() >= goal else f"over {len(curve) - 1}"


def plot(curves: dict[str, tuple[np.ndarray, np.ndarray]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((4.2 * len(curves), 3.2), layout="constrained")
    for axes, (name, pair) in zip(
        np.ravel(figure.subplots(1, len(curves), sharey=True)), curves.items(), strict=True
    ):
        for curve, label in zip(pair, ("volnet's ranking", "closest to the threshold first"), strict=True):
            axes.step(np.arange(1, len(curve)), 100 * curve[1:], where="post", label=label)
        axes.set(title=name, xlabel="answers", xscale="log", ylim=(-5, 100))
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("VOI gap removed, %")
    figure.axes[0].legend(loc="upper left")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the projects")
    parser.add_argument(
        "--case", nargs=3, action="append", required=True, metavar=("NAME", "AFFINITIES", "TRUTH[#REGION]")
    )
    parser.add_argument("--most", type=int, default=3000, help="answers in either order")
    parser.add_argument("--plot", metavar="PNG")
    arguments, curves = parser.parse_args(), {}
    for number, (name, affinities, truth) in enumerate(arguments.case):
        case = Case(arguments.folder / f"project_{number}", affinities, truth)
        ours, plain = (
            take(order(case), 3 * ANSWERS, arguments.most, 0.5) for order in (ranked, closest_first)
        )
        curves[name], reached = (ours, plain), ours[: ANSWERS + 1][-1]
        print(
            f"{name}: {len(case.true_ids) - 1} fragments, VOI {case.default:.3f}, perfect {case.perfect:.3f}"
        )
        print(f"  {ANSWERS} answers remove {reached:.1%}, and closest first {plain[: ANSWERS + 1][-1]:.1%}")
        print(f"  all answers about touching fragments would remove {case.reachable():.1%}")
        for goal in (0.5, reached):
            print(f"  for {goal:.1%}: {needed(ours, goal)} answers, and closest first {needed(plain, goal)}")
        for side, (before, after) in zip(("right", "left"), learning(case), strict=True):
            print(
                f"  --learn on the {side} half, which got no answers: VOI {before:.3f} to {after:.3f}",
                flush=True,
            )
    if arguments.plot:
        plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
