import pytest

from distlm.config.schema import PrepareConfig, TokenizerConfig
from distlm.data.preparation.word_lists import read_word_list
from distlm.errors import UserError
from distlm.store.folder import Folder


@pytest.fixture
def words(tmp_path):
    def words(name, content, **settings):
        (tmp_path / name).write_bytes(content.encode(errors="surrogateescape"))
        config = PrepareConfig(tokenizer=TokenizerConfig("whitespace"), **settings)
        return read_word_list(Folder(tmp_path / name).entry(), config).words.to_pylist()[2:]

    return words


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", 'the\n,\n"\n1990\n'),
        ("plain.csv", 'the\n,\n"\n1990\n'),
        ("fairseq.txt", '<unk> 0 #fairseq:overwrite\nthe 9\n, 8\n" 7\n1990 1\n'),
        ("uniq.txt", '     12 \n      9 the\n      8 ,\n      7 "\n      1 1990\n'),
        ("pieces.vocab", '<unk>\t0\n<s>\t0\nthe\t-2.5\n,\t-3e+00\n"\t-inf\n1990\t-9\n'),
        ("words.txt", '<eps> 0\nthe 1\n, 2\n" 3\n1990 4\n#0 5\n<s> 6\n'),
        ("header.csv", '\ufeffWord,Count\r\nthe,9\r\n",",8\r\n,\r\n"""",7\r\n1990,1\r\n'),
        ("other-header.csv", 'rank;token;count\n1;the;9\n2;,;8\n3;"""";7\n4;1990;1\n'),
        ("pandas.csv", ',word,tag\n0,the,DT\n1,",",P\n2,"""",P\n3,1990,CD\n'),
        ("bare.csv", 'the,9\n",",8\n"""",7\n1990,1\n'),
        ("misnamed.txt", 'the,9\n",",8\n"""",7\n1990,1\n'),
        ("header.tsv", 'word\tcount\nthe\t9\n,\t8\n"\t7\n1990\t1\n'),
        ("a.vec", '4 2\nthe 1 2\n, 0.1 -2\n" 3 4\n1990 5 6\n'),
        ("a.json", '["the", ",", "\\"", "1990"]'),
    ],
)
def test_each_form_gives_the_words(words, name, content):
    assert words(name, content) == ["the", ",", '"', "1990"]


def test_the_column_of_words_may_be_named(words):
    assert words("a.csv", "lemma,form\nbe,is\n", word_field="Form") == ["is"]
    assert words("a.txt", "be\tis\t3\n", word_field="2") == ["is"]
    assert words("a.jsonl", '{"a": {"b": "is"}}', word_field="a.b") == ["is"]


def test_numbers_may_be_the_words(words):
    assert words("a.txt", "10 3\n20 2\n") == words("a.txt", "      3 10\n      2 20\n") == ["10", "20"]
    assert words("a.txt", "1,000\n2,000\n") == ["1,000", "2,000"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "lemma,form\nbe,is\n", "word_field"),
        ("a.txt", "a 3\nb 2\n1 c\n", "line 3"),
        ("a.csv", "a,3\n,,2\n", "row 2: .*quotes"),
        ("vocab.json", '{"a":0,"b":1}', "word_field.*keys_unsorted"),
        ("a.txt", "a\ncaf\udce9\n", "line 2: .*save the word list as UTF-8"),
    ],
)
def test_a_doubtful_list_is_refused(words, name, content, cause):
    with pytest.raises(UserError, match=cause):
        words(name, content)


def test_a_row_of_totals_is_warned_of(words, caplog):
    assert words("a.csv", "Total,3\ntotal,2\n") == ["Total", "total"] and not caplog.text
    assert words("a.csv", "owl,3\nhen,2\nTotal,5\n") == ["owl", "hen", "Total"]
    assert "ends with 'Total'" in caplog.text
