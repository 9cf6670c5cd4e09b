"""The scripts in jobs/, with a stand-in for distlm that prints its arguments."""

import subprocess
from dataclasses import fields

from distlm.config.schema import PrepareConfig, TrainConfig

from support import ROOT


def test_every_setting_goes_to_the_commands_that_have_it(tmp_path, monkeypatch):
    (tmp_path / "distlm").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "distlm").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    prepare, train = (
        {f"{each.name}=x" for each in fields(config)} for config in (PrepareConfig, TrainConfig)
    )
    script = [ROOT / "jobs/prepare-train.sh", "dashboard", "corpus", "folder", *(prepare | train)]
    lines = subprocess.check_output(script, text=True).splitlines()
    assert [{word for word in line.split() if word.endswith("=x")} for line in lines] == [
        prepare,
        train,
        set(),
    ]
