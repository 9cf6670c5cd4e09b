from distlm.store.folder import Folder

from servers import S3
from support import distlm, files, made_up_text


def test_buckets_in_an_object_store_are_those_on_a_disk(models, tmp_path_factory, tmp_path, monkeypatch):
    store = S3(tmp_path_factory.mktemp("s3"))
    try:
        for name, value in store.env.items():
            monkeypatch.setenv(name, value)
        for sizes, seeds in (("1,1,1", range(5)), ("1,2,3", [2, 7])):
            for root in (tmp_path, "s3://corpora"):
                for seed in seeds:
                    Folder(root).put(f"raw/{seed}.txt", made_up_text(10 * len(seeds), seed).encode())
                distlm(
                    "score", models["ngram"], f"{root}/raw", "--out", f"{root}/cut", "--buckets", sizes
                ).ok()
            expected = {
                path: each for path, each in files(tmp_path / "cut").items() if ".scored" not in path.parts
            }
            assert len(expected) >= 15
            assert {path: Folder("s3://corpora/cut").get(str(path)) for path in expected} == expected
    finally:
        store.stop()
