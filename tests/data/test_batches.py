import json
import shutil
from concurrent.futures import wait

import numpy as np
import pytest

from distlm.data.batches import Batches, steps_per_epoch
from distlm.data.dataset import Dataset
from distlm.data.examples import Reach, concatenate
from distlm.data.shards import Shard, Split, write_shard
from distlm.errors import DamagedError
from distlm.store.folder import Folder

from support import manifest, rows, train, wait_until

V = 100_000


def split_of(path, records, order, block=8, shard_blocks=5):
    folder, ids = Folder(path), np.array([token for record in records for token in (*record, 0)])
    size = block * shard_blocks
    starts = range(0, len(ids), size)
    for at in starts:
        write_shard(folder, f"{at}.parquet", ids[at : at + size], block)
    return Split(
        [Shard(folder / f"{at}.parquet", len(ids[at : at + size]), block) for at in starts], V, Reach(order)
    )


def numbered_records(count, seed=0):
    """Every word is different, and their ids rise through the corpus."""
    ends = 2 + np.cumsum(np.random.RandomState(seed).randint(1, 20, count))
    return [list(range(start, stop)) for start, stop in zip([2, *ends], ends, strict=False)]


def by_hand(records, order):
    found = []
    for record in records:
        padded = [V] * (order - 1) + record + [0]
        found += [tuple(padded[at : at + order][::-1]) for at in range(len(record) + 1)]
    return found


def listed(examples):
    return [(target, *context) for context, target in zip(*(each.tolist() for each in examples), strict=True)]


@pytest.mark.parametrize("seed", range(8))
def test_an_epoch_has_every_example_once_and_no_context_crosses_a_record(tmp_path, seed):
    random = np.random.RandomState(seed)
    order, batch_size, window = random.randint(2, 8), random.randint(1, 60), random.randint(1, 9)
    records = numbered_records(random.randint(1, 40), seed)
    split = split_of(tmp_path, records, order)
    expected, steps = by_hand(records, order), steps_per_epoch(split.tokens, batch_size)
    assert listed(concatenate(list(split))) == expected

    span, streams = (1, 1, 3, 2)[seed % 4], (1, 4, 70)[seed % 3]
    batches, epochs = Batches(split, batch_size, seed, window, span=span, streams=streams), []
    for first in (1, steps + 1):
        epoch = [batches[step] for step in range(first, first + steps)]
        assert all(batch.size == batch_size for batch in epoch[:-1])
        epochs.append(listed(concatenate(epoch)))
        assert sorted(epochs[-1]) == sorted(expected)
    assert expected != epochs[0] != epochs[1]


@pytest.mark.parametrize("span", [1, 7])
def test_joined_records_lose_their_end_marks_and_nothing_else(tmp_path, span):
    records = numbered_records(2000)
    split, firsts = split_of(tmp_path, records, 3, block=500), {record[0] for record in records}
    examples = Batches(split, split.tokens, 0, span=span, joined=0.3)[1]
    targets, before = examples.targets, examples.contexts[:, 0]
    assert examples.size == split.tokens
    assert set(targets) == {0, *(word for record in records for word in record)}
    begins = np.isin(targets, list(firsts))
    assert len(set(targets[begins & (before != V)])) == pytest.approx(0.3 * len(records), rel=0.3)
    assert np.sum(targets == 0) == pytest.approx(0.7 * len(records), rel=0.15)
    assert np.all((before == targets - 1) | (targets == 0) | (begins & (before == V)))


def test_a_batch_depends_on_seed_and_step_alone(tmp_path):
    split = split_of(tmp_path, numbered_records(50), 3)
    in_order = Batches(split, 7, 1, 4)
    expected = {step: listed(in_order[step]) for step in range(1, 200)}
    for step in (150, 3, 199, 77):
        assert (
            listed(Batches(split, 7, 1, 4)[step]) == expected[step] != listed(Batches(split, 7, 2, 4)[step])
        )


def test_a_batch_reads_its_window_and_the_next_and_draws_from_the_whole_corpus(tmp_path, monkeypatch):
    read, original = [], Split._read_blocks
    monkeypatch.setattr(
        Split, "_read_blocks", lambda self, blocks: read.extend(blocks) or original(self, blocks)
    )
    records = numbered_records(1000)
    split = split_of(tmp_path, records, 3, shard_blocks=100)
    targets = Batches(split, 50, 0, window_blocks=16)[100].targets
    assert len(read) <= 3 * 2 * 16 < len(split.block_sizes) / 10
    assert set(targets[targets > 0] * 4 // (records[-1][-1] + 1)) == {0, 1, 2, 3}


def test_a_worker_reads_only_the_streams_that_hold_its_examples(tmp_path, monkeypatch):
    read, original = [], Split.read
    monkeypatch.setattr(Split, "read", lambda self, blocks: read.extend(blocks) or original(self, blocks))
    split = split_of(tmp_path, numbered_records(1000), 3, shard_blocks=100)
    batches = Batches(split, 64, 0, window_blocks=32, streams=8)
    for step in range(1, steps_per_epoch(split.tokens, 64) + 1):
        batches.take(step, range(16, 32))
    assert len(read) == pytest.approx(len(split.block_sizes) / 4, rel=0.1)


@pytest.mark.parametrize("streams", [1, 3])
def test_the_slices_of_a_batch_make_up_the_batch(tmp_path, streams):
    split = split_of(tmp_path, numbered_records(50), 3)
    batches = Batches(split, 23, 1, 4, streams=streams)
    for step in range(1, steps_per_epoch(split.tokens, 23) + 2):
        slices = [batches.take(step, part) for part in (range(0), range(9), range(9, 10), range(10, 23))]
        assert listed(concatenate(slices)) == listed(batches[step])


def test_the_examples_of_a_span_are_consecutive(tmp_path):
    split = split_of(tmp_path, [list(range(2, 641))], 2, block=64)
    spans = concatenate([Batches(split, 32, 0, span=8)[step] for step in range(1, 21)]).targets.reshape(-1, 8)
    assert (np.diff(np.where(spans == 0, 641, spans)) == 1).all()
    assert (np.diff(spans[:, 0]) != 8).mean() > 0.9


def test_the_next_window_is_read_ahead_and_no_file_is_opened_twice(tmp_path, monkeypatch):
    split, opened, readers = split_of(tmp_path, numbered_records(300), 3, shard_blocks=20), [], []
    open_file, read = Folder.open, Split.read
    monkeypatch.setattr(Folder, "open", lambda self: opened.append(str(self)) or open_file(self))
    monkeypatch.setattr(Split, "read", lambda self, blocks: readers.append(1) or read(self, blocks))
    batches = Batches(split, 5, 0, window_blocks=16)
    batches[1]
    wait_until(lambda: len(readers) >= 2)
    for step in range(2, steps_per_epoch(split.tokens, 5)):
        batches[step]
    assert len(readers) > 10
    assert len(opened) == len(set(opened)) > 5


@pytest.mark.parametrize("batch_size", [1, 7, 32, 100])
def test_loaded_steps_need_no_more_reading(tmp_path, monkeypatch, batch_size):
    split, step = split_of(tmp_path, numbered_records(30), 3), 1
    batches, plain, read = Batches(split, batch_size, 0, 4), Batches(split, batch_size, 0, 4), Split.read
    expected = [listed(plain[at]) for at in range(1, 2 * steps_per_epoch(split.tokens, batch_size) + 1)]
    while step <= len(expected):
        count = batches.load(step, range(batch_size), 60)
        monkeypatch.setattr(Split, "read", lambda *_: 1 / 0)  # This fails only a read of the next window.
        assert [listed(batches[step + at]) for at in range(count)] == expected[step - 1 :][:count] != []
        wait([*batches._reads.values()])
        monkeypatch.setattr(Split, "read", read)
        step += count


def test_a_large_split_is_sampled_evenly(tmp_path):
    records = numbered_records(500)
    split = split_of(tmp_path, records, 3)
    sample = split.sample(200)
    assert len(set(listed(sample))) == 200
    assert set(listed(sample)) <= set(by_hand(records, 3))
    assert np.histogram(sample.targets[sample.targets > 0], 4)[0].min() > 30
    assert listed(split.sample(split.tokens)) == by_hand(records, 3)


def test_a_damaged_shard_is_noticed(tmp_path):
    split = split_of(tmp_path, numbered_records(100), 3, block=2000)
    content = bytearray((tmp_path / "0.parquet").read_bytes())
    content[200] ^= 1
    (tmp_path / "0.parquet").write_bytes(content)
    with pytest.raises(DamagedError, match=r"0\.parquet"):
        list(split)


@pytest.mark.slow
def test_a_manifest_past_32_bits(data, tmp_path):
    """Its shards are all one file."""
    large, size = shutil.copytree(data, tmp_path / "data"), 2**23
    found = manifest(large)
    ids = np.arange(size) % found["vocab_size"]
    shards = [write_shard(Folder(large), "train-00000.parquet", ids, found["block_tokens"])] * 600
    found["splits"]["train"] |= {"tokens": 600 * size, "shards": shards}
    (large / "manifest.json").write_text(json.dumps(found))
    split = Dataset(Folder(large)).split("train", 2)
    assert split.tokens > 2**32
    contexts, targets = Batches(split, 1000, 0)[steps_per_epoch(split.tokens, 1000)]
    assert len(targets) == split.tokens % 1000
    assert (contexts[targets > 1, 0] == targets[targets > 1] - 1).all()
    train(large, tmp_path / "run", "train.max_steps=2").ok()
    assert len(rows(tmp_path / "run", "loss")) == 2
