"""answers.csv, as scripts, spreadsheets, kills and other writers leave it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from project_samples import drawn_project, groups

from volnet.errors import InputError
from volnet.proofreading.answers import Answers
from volnet.proofreading.project import Project


@pytest.fixture
def row(tmp_path):
    return drawn_project(tmp_path, [[1, 2, 3, 4]], {(1, 2): 0.9})


@pytest.mark.parametrize(
    "content",
    [
        b"a,b,same\n12,34,1\n5,6,0",
        b"\xef\xbb\xbfa,b,same\r\n12,34,1\r\n5,6,0\r\n",
        b"a,b,same\r12,34,1\r5,6,0\r",
        b"A;B;Same;note\n12;34;1,0;caf\xe9, good\n;;;\n5;6;0;\n",
        b"a\tb\tsame\n12\t34\tTRUE\n5\t6\tFALSE\n",
        b"a;b;same\n12;34;1\n5,6,0\n",
        b'sep=,\nMy answers,,\n\n"a","b","same",note\n"12.0", 34 ,1,"two\n7,8,1\nlines"\n5,6,0\n',
        b"12,34,1\n5,6,0\n",
        b"a,b,same\n12,34,1\na,b,same\n5,6,0\n",
        b"a,b,same\n12,34,1\n5,6,0\n77,8",
    ],
)
def test_each_way_to_save_reads_alike_and_takes_changes(tmp_path, content):
    (path := tmp_path / "answers.csv").write_bytes(content)
    assert Answers.read(path, 99).rows.tolist() == [[12, 34, 1], [5, 6, 0]]
    (known := Answers.read(path, 99)).append(7, 9, True)
    grown = Answers.read(path, 99, known)
    assert grown.lines.tolist() == Answers.read(path, 99).lines.tolist()
    grown.remove(0)
    assert Answers.read(path, 99).rows.tolist() == [[5, 6, 0], [7, 9, 1]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b,same\n1,2,maybe", r"csv:2: .*not an answer"),
        (b"a,b,same\n1,2\n3,4,1\n", r"csv:2: .*not an answer"),
        (b"a,b,same\n\n1,2,2\n", r"csv:3: .*not an answer"),
        (b"a;b;same\n1.000;2;1\n", "not an answer"),
        (b"same,a,b\n1,2,1\n", "first columns are a,b,same"),
        (b"a,b,same\n1,100,1\n", "no fragment 100"),
        (b"a,b,same\n0,1,1\n", "no fragment 0"),
        (b"a,b,same\n3,3,0\n", "cannot be parted"),
        (b'a,b,same\n1,2,1,"open\n3,4,1\n', "quotation"),
        ("a,b,same\n1,2,1\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_what_is_no_answer_is_refused_with_its_line(tmp_path, content, message):
    (path := tmp_path / "answers.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        Answers.read(path, 99)


def test_a_program_that_holds_the_file_open_loses_nothing_to_an_undo(row):
    with (row.folder / "answers.csv").open("a") as file:
        row.answer(2, 3, True)
        print("3,4,1", file=file, flush=True)
        assert row.undo() == ("same", 2, 3)
        print("1,2,0", file=file, flush=True)
    assert row.refresh()
    assert not row.refresh()
    assert groups(row) == [[1], [2], [3, 4]]


def test_two_writers_lose_nothing(row):
    def answer(pair):
        project = Project(row.folder)
        project.skip(*pair)
        for _ in range(10):
            project.answer(*pair, True)

    with ThreadPoolExecutor() as pool:
        list(pool.map(answer, [(2, 3), (3, 4)]))
    assert Project(row.folder).progress().items() >= {"answers": 20, "skipped": 2, "segments": 1}.items()


def test_undo_takes_back_each_kind_of_action_in_turn(row):
    def state():
        return groups(row), row.questions(9), row.checked().tolist(), (row.folder / "answers.csv").read_text()

    states = []
    for act in (
        lambda: row.answer(2, 3, True),
        lambda: row.skip(3, 4),
        lambda: row.answer(3, 2, False),
        lambda: row.check(1),
        lambda: row.check(2, checked=False),
    ):
        states.append(state())
        act()
        assert state() != states[-1]
    for kind in ("uncheck", "check", "different", "skip", "same"):
        assert row.undo().kind == kind
        assert state() == states.pop()
    assert row.undo() is None


def test_after_a_restart_undo_takes_back_the_last_answer(row):
    row.answer(2, 3, True)
    assert Project(row.folder).undo() == ("same", 2, 3)
    assert row.undo() is None


def test_a_checked_mark_lapses_while_its_segment_is_changed(row):
    row.check(2)
    assert Project(row.folder).checked().tolist() == [1]
    assert [each[:2] for each in row.questions(9)] == [(3, 4)]
    row.answer(2, 3, True)
    assert row.checked().tolist() == []
    row.undo()
    assert row.progress()["checked_share"] == 0.5
