"""`python gcs.py PORT` stands in for Google Cloud Storage, with the bucket `corpora` in memory.

It serves the part of the JSON API that Arrow uses, and is strict where the service is. There are no folders,
only names. A range that starts at or after an object's end gets 416. A replaced version is gone. An upload
is invisible until it is finished.
"""

import itertools
import json
import re
import sys
from contextlib import suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET, PAGE = "corpora", 20
objects, uploads, serial = {}, {}, itertools.count(1)


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def serve(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        bucket, kind, name = re.fullmatch(r"(?:/upload)?/storage/v1/b/([^/]+)(/o)?/?(.*)", url.path).groups()
        if bucket != BUCKET:
            return self.answer(404)
        if not kind:
            return self.answer(200, {"name": BUCKET})
        if name:
            return self.serve_object(unquote(name))
        return {"GET": self.list_page, "POST": self.start_upload, "PUT": self.go_on_uploading}[self.command]()

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def serve_object(self, name):
        about, content = objects.get(name, (None, None))
        if not about or self.query.get("generation", about["generation"]) != about["generation"]:
            return self.answer(404)
        if self.command == "DELETE":
            del objects[name]
            return self.answer(204, b"")
        if self.query.get("alt") != "media":
            return self.answer(200, about)
        headers = {"x-goog-generation": about["generation"]}
        if "Range" not in self.headers:
            return self.answer(200, content, headers)
        first, last = re.fullmatch(r"bytes=(\d+)-(-?\d*)", self.headers["Range"]).groups()
        first, last = int(first), min(int(last or len(content)), len(content) - 1)
        if first > last:
            return self.answer(416)
        headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
        return self.answer(206, content[first : last + 1], headers)

    def list_page(self):
        prefix, delimiter, found = self.query.get("prefix", ""), self.query.get("delimiter"), {}
        for name, (about, _) in objects.copy().items():
            if name.startswith(prefix):
                head, cut, _ = name[len(prefix) :].partition(delimiter) if delimiter else ("", "", "")
                found |= {prefix + head + cut: None} if cut else {name: about}
        names = sorted(name for name in found if name > self.query.get("pageToken", ""))
        page = names[: min(PAGE, int(self.query.get("maxResults", PAGE)))]
        result = {
            "items": [found[name] for name in page if found[name]],
            "prefixes": [name for name in page if not found[name]],
        }
        self.answer(200, result | ({"nextPageToken": page[-1]} if page != names else {}))

    def start_upload(self):
        assert self.query["uploadType"] == "resumable"
        number = str(next(serial))
        uploads[number] = self.query.get("name") or json.loads(self.body)["name"], bytearray()
        location = f"http://{self.headers['Host']}/upload/storage/v1/b/{BUCKET}/o?upload_id={number}"
        self.answer(200, b"", {"Location": location})

    def go_on_uploading(self):
        name, content = uploads[self.query["upload_id"]]
        first, total = re.fullmatch(
            r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", self.headers["Content-Range"]
        ).groups()
        if first:
            content[int(first) :] = self.body
        if total != str(len(content)):
            return self.answer(308, b"", {"Range": f"bytes=0-{len(content) - 1}"} if content else {})
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        about = {
            "bucket": BUCKET,
            "name": name,
            "size": total,
            "generation": str(next(serial)),
            "updated": now,
        }
        objects[name] = about, bytes(content)
        return self.answer(200, about)

    def answer(self, code, content=None, headers=None):
        if not isinstance(content, bytes):
            content = json.dumps(
                content or {"error": {"code": code, "message": self.responses[code][0]}}
            ).encode()
        self.send_response(code)
        for header in ((headers or {}) | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        with suppress(ConnectionError):  # Arrow starts downloads that it does not finish.
            self.wfile.write(content)

    def log_message(self, *_):
        pass


ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
