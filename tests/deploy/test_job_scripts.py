"""The scripts in jobs/, with a stand-in for distlm that prints its arguments."""

import subprocess
from dataclasses import asdict, fields

import pytest

from distlm.config.compose import Settings
from distlm.config.schema import PrepareConfig, TrainConfig
from distlm.parallel.layout import Hardware
from distlm.tables import dotted
from distlm.training.request import fill_in

from support import ROOT, Result


@pytest.fixture(autouse=True)
def stand_in(tmp_path, monkeypatch):
    (tmp_path / "distlm").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "distlm").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")


def test_every_setting_goes_to_the_commands_that_have_it():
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


def test_a_scaling_study_needs_its_lengths():
    result = subprocess.run([ROOT / "jobs/scaling.sh", "URL", "IN", "OUT"], capture_output=True, text=True)
    Result(result.returncode, result.stdout, result.stderr).refused("train.tokens", "bench.sh")


@pytest.mark.slow
def test_the_points_of_a_scaling_study_turn_only_the_dial_and_the_length(data):
    script = [ROOT / "jobs/scaling.sh", "URL", "IN", "OUT", "train.tokens=5k,300M"]
    training = subprocess.check_output(script, text=True).splitlines()[0]
    overrides = [word for word in training.split() if "=" in word]
    requests = [
        fill_in(settings, lambda config: Hardware(1, 8))
        for _, settings in Settings(TrainConfig, overrides, literals={"data": str(data)}).sweep()
    ]
    points = [dotted(asdict(request.config)) for request in requests]
    varied = {key for key, value in points[0].items() if any(each[key] != value for each in points)}
    assert varied - {choice.key for choice in requests[0].choices} == {"model.features", "train.tokens"}
    assert (points[0]["model.encoder"], points[0]["model.tied"]) == ("deep", True)
