import json

import pytest

import distlm as package

from support import distlm

QUESTIONS = 'id,question,a),b),c)\nq1,w1 _____ w73,w5,w10,w2\nq2,"w0 w3, ___",w24,w7,\n'


def test_the_likeliest_sentence_wins_and_is_marked(any_model, tmp_path):
    (tmp_path / "q.csv").write_text(QUESTIONS)
    model, found = package.load(any_model), distlm("complete", any_model, tmp_path / "q.csv", "--json").json()
    first, second = found["choices"]
    expected = {
        name: model.score(f"w1 {word} w73") for name, word in (("a)", "w5"), ("b)", "w10"), ("c)", "w2"))
    }
    assert first["log10_probs"] == pytest.approx(expected)
    assert (first["choice"], list(second["log10_probs"])) == (max(expected, key=expected.get), ["a)", "b)"])
    assert (
        distlm("complete", any_model, tmp_path / "q.csv").lines()[0]
        == f"q1\t{first['choice']}\t{first['text']}"
    )

    wrong = ({"a)", "b)"} - {second["choice"]}).pop()
    (tmp_path / "key.csv").write_text(
        f"\ufeffID;answer\r\nq2;{wrong}\r\n;\r\nq1;{first['choice'][0].upper()}\r\n"
    )
    marked = distlm(
        "complete", any_model, tmp_path / "q.csv", "--answers", tmp_path / "key.csv", "--json"
    ).json()
    assert (marked["correct"], marked["accuracy"], marked["chance"]) == (1, 0.5, pytest.approx(5 / 12))


def test_json_lines_may_hold_a_list_and_their_own_answers(models, tmp_path):
    row = {"question": "w1 ___ w73", "options": ["w99", "w10"], "answer": "w10"}
    (tmp_path / "q.jsonl").write_text(json.dumps(row) + "\n\n")
    assert distlm("complete", models["ngram"], tmp_path / "q.jsonl").ok().out.startswith("1 of 1 are right")


@pytest.mark.parametrize(
    ("questions", "key", "words"),
    [
        ("question,a,b\nno gap,x,y", None, "0 gaps"),
        ("question,a,b\n___ and ___,x,y", None, "2 gaps"),
        ("question,a\n___,x", None, "candidates=[a,b,c]"),
        ("question,a,b\n___,x,", None, "two candidates"),
        ("id,question,a,b\n1,___,x,y\n1,___,x,y", None, "twice"),
        ("sentence,a,b\n___,x,y", None, "text_field"),
        ("question,a,b,answer\n___,an,a,a", None, "rename the columns"),
        (QUESTIONS, "id,key\nq1,a", "give the name 'answer'"),
        (QUESTIONS, "id,answer\nq1,a\nq3,a", "no answer for 1"),
        (QUESTIONS, "id,answer\nq1,a\nq2,c", "none of its candidates"),
    ],
)
def test_mistakes_get_one_line(models, tmp_path, questions, key, words):
    (tmp_path / "q.csv").write_text(questions)
    (tmp_path / "key.csv").write_text(key or "")
    options = ["--answers", tmp_path / "key.csv"] if key else []
    distlm("complete", models["ngram"], tmp_path / "q.csv", *options).refused(words)


def candidates_of(models, file, *settings):
    return list(
        distlm("complete", models["ngram"], file, "--json", *settings).json()["choices"][0]["log10_probs"]
    )


@pytest.mark.parametrize(
    "names", ["a) b)", "A B", "(a) (b)", "option1 option2", "choice_a choice_b", "ending0 ending1"]
)
def test_other_columns_are_no_candidates(models, tmp_path, names):
    first, second = names.split()
    (tmp_path / "q.csv").write_text(f"source,question,{first},{second},note1,note2\nw0,w1 ___,w5,w9,w10,w1\n")
    assert candidates_of(models, tmp_path / "q.csv") == [first, second]


@pytest.mark.parametrize("names", ["good bad genre", "a b n", "right option1 wrong", "x y z"])
def test_doubtful_columns_must_be_named(models, tmp_path, names):
    first, second, other = names.split()
    (file := tmp_path / "q.csv").write_text(f"question,{first},{second},{other}\nw1 ___,w5,w9,w10\n")
    distlm("complete", models["ngram"], file).refused("candidates=[a,b,c]", repr(other))
    assert candidates_of(models, file, f"candidates=[{first},{second}]") == [first, second]
    distlm("complete", models["ngram"], file, f"candidates=[{first},typo]").refused("'typo'", repr(second))


def test_a_list_of_tags_is_not_taken_for_the_candidates(models, tmp_path):
    (file := tmp_path / "q.jsonl").write_text(
        '{"question": "w1 ___", "good": "w2", "bad": "w3", "tags": ["w0", "w1"]}'
    )
    distlm("complete", models["ngram"], file).refused("candidates=")


def test_a_list_beside_a_series_must_be_chosen(models, tmp_path):
    row = {"question": "w1 ___", "a)": "w5", "b)": "w9", "options": ["w10", "w1", "w2"]}
    (file := tmp_path / "q.jsonl").write_text(json.dumps(row))
    distlm("complete", models["ngram"], file).refused("candidates=")
    assert candidates_of(models, file, "candidates=[a,b]") == ["a)", "b)"]
    assert candidates_of(models, file, "candidates=[options]") == ["1", "2", "3"]


def test_a_key_is_read_in_one_way_and_ties_are_wrong(models, tmp_path):
    (tmp_path / "q.csv").write_text(",question,a,b,answer\n0,w1 ___,zz,a,a\n1,w1 ___,w10,w99,w10\n")
    found = distlm("complete", models["ngram"], tmp_path / "q.csv", "--json").json()
    assert (found["correct"], found["tied"], list(found["choices"][0]["log10_probs"])) == (1, 1, ["a", "b"])


def test_the_printed_table_holds_no_formula(models, tmp_path):
    (tmp_path / "q.csv").write_text("id,question,a,b\n=1+1,w1 ___,@x,@y\n")
    (line,) = distlm("complete", models["ngram"], tmp_path / "q.csv").lines()
    assert line.split("\t") == [" =1+1", "a", " @x"]
