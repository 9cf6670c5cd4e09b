import shutil

from distlm.store.folder import Folder

from servers import S3
from support import distlm, made_up_text


def test_an_object_store_keeps_the_users_files_and_no_stale_ones(models, tmp_path, monkeypatch):
    run, store = shutil.copytree(models["neural"], tmp_path / "run"), S3(tmp_path)
    try:
        for name, value in store.env.items():
            monkeypatch.setenv(name, value)
        bucket = Folder("s3://corpora")
        for seed in range(3):
            bucket.put(f"raw/{seed}.txt", made_up_text(20, seed).encode())
        score = ["score", models["ngram"], "s3://corpora/raw", "--keep", 0.5, "--out", "s3://corpora/kept"]
        for name, command in {
            "report/report.csv": ["report", run, "--out", "s3://corpora/report"],
            "map.svg": ["neighbors", run, "--among", 5, "--map", "s3://corpora/map.svg"],
            "kept/0.txt.jsonl": score,
        }.items():
            distlm(*command).ok()
            distlm(*command).ok()
            bucket.put(name, b"mine")
            distlm(*command).refused(f"{name} exists")
            assert bucket.get(name) == b"mine"
            bucket.delete(name)
        bucket.delete("raw/1.txt")
        distlm(*score).ok()
        assert (bucket / "kept").names() == [".scored", "0.txt.jsonl", "2.txt.jsonl"]
    finally:
        store.stop()
