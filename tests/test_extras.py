import sys

from support import distlm, train


def test_what_needs_a_missing_extra_names_it(data, unbroken, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    (text := tmp_path / "text.txt").write_text("w1 w2 w3\n" * 5)
    for result in (
        train(data, tmp_path / "run", "train.init_features=lsi"),
        distlm("neighbors", unbroken, "--map", tmp_path / "map.png"),
        distlm("neighbors", unbroken, "w2", "--senses", 2, "--corpus", text),
    ):
        result.refused("distlm[analysis]")
    assert list(tmp_path.iterdir()) == [text]
