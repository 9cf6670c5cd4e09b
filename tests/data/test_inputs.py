import pytest

from distlm.data.inputs import Finder
from distlm.errors import UserError

NAMES = ["a.txt", "b [1].txt", "deep/c.txt", "deep/er/d.txt", "deep/er/e.csv", "year=é/f.txt"]


@pytest.fixture
def found(tmp_path, monkeypatch):
    for name in (*NAMES, ".git/config", "deep/._c.txt", "deep/_SUCCESS", "deep/README.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    return lambda path: [each.place.location.removeprefix(f"{tmp_path}/") for each in Finder().files(path)]


def test_folders_and_globs(found, tmp_path):
    assert found(".") == found(f"file://{tmp_path}") == found("*") == NAMES
    assert found("*.txt") == found(f"file://{tmp_path}/*.txt") == NAMES[:2]
    assert found("**/*.txt") == [name for name in NAMES if name.endswith(".txt")]
    assert found("d??p/*/[a-d].txt") == ["deep/er/d.txt"]


def test_a_link_to_nothing_is_not_passed_over(found, tmp_path):
    (tmp_path / "deep/gone.txt").symlink_to("unmounted")
    for path in ("deep", "deep/*.txt"):
        with pytest.raises(UserError, match=r"gone\.txt is a link to nothing"):
            found(path)
    assert found("deep/c*") == ["deep/c.txt"]


def test_a_file_that_is_named_is_taken_whatever_its_name(found):
    for name in ("b [1].txt", "deep/README.md", ".git/config"):
        assert found(name) == [name]


@pytest.mark.parametrize(
    ("path", "cause"), [("absent", "does not exist"), ("*.gz", "matches no"), ("bare", "holds no")]
)
def test_nothing_to_read(found, tmp_path, path, cause):
    (tmp_path / "bare").mkdir()
    with pytest.raises(UserError, match=cause):
        found(path)
