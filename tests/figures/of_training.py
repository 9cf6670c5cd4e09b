"""The figures of training on one machine."""

import csv
import shutil

from corpora import books, five_gram, kept, novels, prepared, public, standard, trained
from page import ONE_CORE, PAGE, UNTRACKED, figure, rate, seconds
from support import distlm, manifest, perplexity, rows, status


def table_in(file):
    with file.open() as lines:
        return list(csv.DictReader(lines))


@figure(long=True)
def test_race():
    distlm("bench", novels(), "--out", kept("race"), "bench.budgets=[25s,100s,400s]", *ONE_CORE).ok()
    shutil.copy(kept("race") / "race.png", PAGE.parent)
    found = {}
    for row in table_in(kept("race") / "race.csv"):
        own = found.setdefault(row["method"], {"Validation perplexity, one core": row["method"]})
        own[f"{float(row['budget']):g} s"] = f"{float(row['valid_perplexity']):.1f}"
    return found.values()


@figure()
def test_a_minute(tmp_path):
    french = prepared("french", public("europarl/french.txt.gz"), "tokenizer=whitespace")
    for name, data in {"French Europarl": french, "WikiText-2": standard("wikitext2")}.items():
        command = ["train", data, "--run", run := tmp_path / data.name, "train.budget=60s", UNTRACKED]
        took = seconds(lambda command=command: distlm(*command).ok())
        yield {
            "Corpus": name,
            "Training tokens": f"{manifest(data)['splits']['train']['tokens']:,}",
            "Seconds": f"{took:.0f}",
            "Test perplexity": f"{perplexity(run, data):.1f}",
            "KN5's": f"{perplexity(five_gram(data), data):.1f}",
        }


@figure(long=True)
def test_published():
    found = {}
    for name, title in {"ptb": "Penn Treebank", "wikitext2": "WikiText-2"}.items():
        data, mixed = standard(name), kept(f"{name}-mixed")
        run = trained(f"{name}-run", data, f"recipe={name}", *ONE_CORE)
        if not (mixed / "manifest.json").exists():
            distlm("mix", run, five_gram(data), "--cache", 2000, "--fit", data, "--out", mixed).ok()
        own = distlm("eval", run, data, "--json").json()
        values = {
            "The network": own["perplexity"],
            "The same with a cache of 2,000 words and KN5": perplexity(mixed, data),
            "The network, with each record alone": own["perplexity_alone"],
            "KN5, with each record alone": perplexity(five_gram(data), data),
        }
        for model, value in values.items():
            found.setdefault(model, {"Test perplexity": model})[title] = f"{value:.1f}"
    return found.values()


@figure(long=True)
def test_table_1():
    distlm("reproduce", standard("brown"), "--out", kept("table1"), UNTRACKED).ok()
    for row in table_in(kept("table1") / "table.csv"):
        if row["paper_test"] and row["mixed"] != "yes":
            yield {
                "Model": row["model"] if row["softmax"] else f"{row['model']}, order {row['order']}",
                "Test perplexity": f"{float(row['test']):.1f}",
                "Over KN5's": f"{float(row['ratio']):.3f}",
                "The paper's": row["paper_test"],
                "Over its KN5's": f"{float(row['paper_ratio']):.3f}",
            }


@figure(long=True)
def test_large_batches():
    small = "recipe=large model.features=48 model.cross_records=true validation.max_tokens=200000"
    lengths = {"257M, one pass": "model.ngram_rows=8227061", "32M": "train.tokens=32M"}
    batches = {
        "257M, one pass": [(16_384, False), (32_768, False), (131_072, True)],
        "32M": [(4096, False), (8192, False), (32_768, False), (32_768, True), (131_072, False)],
    }
    for tokens, length in lengths.items():
        for size, is_late in batches[tokens]:
            settings = f"{small} {length} train.batch_size={size} train.late_rows={is_late}".split()
            run = trained(f"batch-{tokens[:3]}-{size}-{is_late}", books(), *settings, UNTRACKED)
            yield {
                "Tokens": tokens,
                "Batch": f"{size:,}" + ", late rows" * is_late,
                "Steps": f"{status(run)['step']:,}",
                "Validation perplexity": f"{rows(run, 'valid_perplexity')[-1][1]:.2f}",
            }


@figure()
def test_step(tmp_path):
    grids = {
        "Exact, batch 256": ["bench.baselines=[cross_entropy,chunked]"],
        "Sampled, batch 1,024": ["softmax=sampled", "train.batch_size=1024", "bench.baselines=[sparse]"],
    }
    for number, (name, grid) in enumerate(grids.items()):
        common = ["model=mlp9", "bench.layouts=[1x1x2]", "bench.seconds=2", UNTRACKED]
        distlm("bench", standard("brown"), "--out", tmp_path / str(number), *common, *grid).ok()
        ours, *theirs = table_in(tmp_path / f"{number}/results.csv")
        yield {
            "Softmax": name,
            "distlm, tokens/s": rate(ours["tokens_per_second"]),
            "The best plain PyTorch": rate(max(float(row["tokens_per_second"]) for row in theirs)),
            "Ratio": f"{float(ours['vs_one_process']):.1f}",
            "Share of the limit": f"{float(ours['share_of_limit']):.0%}",
        }
