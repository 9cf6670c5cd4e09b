import re

import pytest

import page
from support import ROOT


def test_every_figure_has_one_table_and_every_table_a_figure():
    files = [*ROOT.glob("tests/figures/of_*.py"), ROOT / "tests/cluster/figures.py"]
    figures = [name for file in files for name in re.findall(r"@figure.*\ndef test_(\w+)", file.read_text())]
    assert sorted(name for name, _ in re.findall(page.TABLE.format(r"\w+"), page.PAGE.read_text())) == sorted(
        figures
    )


def test_a_figure_is_measured_only_when_its_key_has_changed_or_it_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "PAGE", tmp_path / "page.md")
    monkeypatch.delenv("ONLY", raising=False)
    page.PAGE.write_text("before\n<!-- figure toy none -->\nold\n<!-- end -->\nafter\n")
    values = iter(range(9))

    @page.figure()
    def toy():
        yield {"Name": "a", "Value": next(values)}

    toy()
    with pytest.raises(pytest.skip.Exception, match="up to date"):
        toy()
    assert re.fullmatch(r"(?s)before\n.*\| Name \| Value \|.*\| a \| 0 \|.*\nafter\n", page.PAGE.read_text())
    monkeypatch.setattr(page, "source_key", lambda: "changed")
    toy()
    monkeypatch.setenv("ONLY", "toy")
    toy()
    assert "| a | 2 |" in page.PAGE.read_text()
