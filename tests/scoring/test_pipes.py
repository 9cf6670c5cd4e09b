"""`score` answers a pipe that waits, and reads it as it would read a file."""

import json
import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from distlm.config.schema import ReadingConfig
from distlm.data.readers import lines as pipes
from distlm.data.readers import read_rows, spans
from distlm.data.readers.spans import Reading, Span
from distlm.errors import UserError
from distlm.store.folder import Folder

from support import DISTLM, distlm


def batches_of(path, **settings):
    config = ReadingConfig(**settings)
    reading = Reading(Span.of(Folder(path).entry(), config), config, follows_pipe=True)
    return (rows.texts.to_pylist() for rows in read_rows(reading) if len(rows.texts))


@contextmanager
def piped(**settings):
    """Yield a pipe's writing end, and a function that returns the next batch unless the reader hangs."""
    source, sink = os.pipe()
    with ThreadPoolExecutor(1) as thread, open(source), open(sink, "wb", buffering=0) as writer:
        batches = batches_of(f"/dev/fd/{source}", **settings)
        yield writer, lambda: thread.submit(next, batches, None).result(timeout=30)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("settings", "header", "form"),
    [
        ({}, "", "{}\n"),
        ({"encoding": "utf-16-le"}, "", "{}\n"),
        ({"record": "paragraph"}, "", "{}\n\n"),
        ({}, "", '{{"text": "{}"}}\n'),
        ({"format": "jsonl"}, "", '{{"text": "{}"}}\n'),
        ({"format": "csv"}, "n,text\n", '1,"{}"\n'),
        ({"format": "conllu"}, "", "1\t{}" + "\t_" * 8 + "\n\n"),
    ],
)
def test_a_record_is_read_before_the_next_is_whole(settings, header, form, end):
    def encoded(text):
        return text.replace("\n", end).encode(settings.get("encoding", "utf-8"))

    first, second = (encoded(form.format(text)) for text in ("one", "één"))
    with piped(**settings) as (writer, next_batch):
        writer.write(encoded(header) + first + second[:1])
        assert next_batch() == ["one"]
        writer.write(second[1:])
        assert next_batch() == ["één"]
        writer.close()
        assert next_batch() is None


def test_a_full_pipe_gives_full_batches(monkeypatch):
    monkeypatch.setattr(spans, "BATCH_BYTES", 1000)
    monkeypatch.setattr(pipes, "_READ_BYTES", 64)
    with piped() as (writer, next_batch):
        writer.write(b"some text\n" * 250)
        assert [len(next_batch()) for _ in range(3)] == [100, 100, 50]


def test_a_missing_field_is_not_judged_by_the_first_line():
    with piped(format="jsonl") as (writer, next_batch):
        for line, texts in ((b'{"n": 1}\n', [None]), (b'{"text": "a"}\n', ["a"])):
            writer.write(line)
            assert next_batch() == texts
    with piped(format="jsonl") as (writer, next_batch):
        writer.write(b'{"body": "a"}\n')
        assert next_batch() == [None]
        writer.close()
        with pytest.raises(UserError, match=r"no field 'text'.*'body'"):
            next_batch()


def test_text_under_another_key_is_refused_before_it_is_answered():
    with piped() as (writer, next_batch):
        writer.write(b'{"body": "an owl flew by"}\n')
        with pytest.raises(UserError, match=r"no field 'text'.*'body'"):
            next_batch()


@pytest.mark.parametrize("seed", range(30))
def test_a_pipe_has_the_records_of_a_file_wherever_it_pauses(seed, tmp_path, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(spans, "BATCH_BYTES", draw.randint(1, 60))
    monkeypatch.setattr(spans, "MAX_RECORD_CHARACTERS", 40)
    monkeypatch.setattr(pipes, "_READ_BYTES", draw.randint(1, 20))
    monkeypatch.setattr(pipes, "select", SimpleNamespace(select=lambda *_: [draw.randint(0, 1)]))
    parts = [b"a", "é我".encode(), b"\n", b"\r\n", b"\r", b"\xff", b"long" * 8]
    (tmp_path / "file").write_bytes(content := b"start\n" + b"".join(draw.choices(parts, k=100)))
    with piped(skip_bad=True) as (writer, next_batch):
        writer.write(content)
        writer.close()
        found = [text for batch in iter(next_batch, None) for text in batch]
    assert found == [text for batch in batches_of(tmp_path / "file", skip_bad=True) for text in batch]


@pytest.mark.slow
def test_a_program_gets_each_answer_before_it_writes_again(models, tmp_path):
    lines, ends = ["w1 w2\n", "\n", "w3 martian\r\n"], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    (tmp_path / "file").write_text("".join(lines))
    expected = distlm("score", models["ngram"], tmp_path / "file").json_lines()
    with (
        ThreadPoolExecutor(1) as thread,
        subprocess.Popen([*DISTLM, "score", models["ngram"]], bufsize=0, **ends) as process,
    ):
        try:
            for line, answer in zip(lines, expected, strict=True):
                process.stdin.write(line.encode())
                assert json.loads(thread.submit(process.stdout.readline).result(timeout=60)) == answer
        finally:
            process.stdin.close()
    assert process.returncode == 0
