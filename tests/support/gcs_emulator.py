"""An in-memory Cloud Storage server on loopback, with the part of the JSON API that gcsfs and TensorStore use.

TensorStore needs object generations and their preconditions, which the emulators on PyPI do not implement.
"""

import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

BUCKET = "test-bucket"


class GcsEmulator(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects = {}  # name: (generation, content)
        self.generations = itertools.count(1)
        self.lock = threading.Lock()
        self.forbidden_pattern = None  # requests for matching object names get status 403

    def build_environment(self, empty_directory):
        """Return the variables that give every client this address and no credentials. None means unset."""
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "FSSPEC_GCS": json.dumps({"token": "anon"}),
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # it uses gRPC, which ignores the address
            "GCSFS_NO_TELEMETRY": "true",
            "EPATH_USE_TF": "false",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",  # ends TensorStore's search for credentials
            # Without credentials, Orbax's gRPC client for the bucket layout fails before it connects.
            "GOOGLE_APPLICATION_CREDENTIALS": None,
            "CLOUDSDK_CONFIG": str(empty_directory),
            "NO_GCE_CHECK": "true",
            "no_proxy": "127.0.0.1",
        }


class _RequestHandler(BaseHTTPRequestHandler):
    def handle_request(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, headers = self.route_request(url.path, dict(parse_qsl(url.query)), body)
        if status >= 400:
            content = {"error": {"code": status, "message": self.responses[status][0]}}
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = handle_request

    def log_message(self, *arguments):
        pass

    def route_request(self, path, query, body):
        route = re.fullmatch(rf"(?:/upload|/download)?/storage/v1/b/{BUCKET}(/o)?(?:/(.+))?", path)
        if not route:
            return 404, None, {}
        if not route[1]:
            return 200, {"name": BUCKET}, {}
        if query.get("uploadType") == "resumable":  # test objects fit into one chunk
            name = quote(json.loads(body)["name"], safe="")
            return 200, b"", {"Location": f"{self.server.url}{path}?uploadType=media&name={name}"}
        if query.get("uploadType") == "multipart":
            _, metadata, data, _ = body.split(body.partition(b"\n")[0])
            query["name"], body = json.loads(metadata.partition(b"\n\n")[2])["name"], data.partition(b"\n\n")[2][:-1]
        if name := unquote(route[2] or "") or query.get("name"):
            return self.access_object(name, query, body)
        return 200, self.list_objects(query.get("prefix", ""), query.get("delimiter")), {}

    def access_object(self, name, query, body):
        generation, content = self.server.objects.get(name, (0, b""))
        if self.server.forbidden_pattern and re.search(self.server.forbidden_pattern, name):
            return 403, None, {}
        if not generation and self.command in ("GET", "DELETE"):
            return 404, None, {}
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return 412, None, {}
        if int(query.get("ifGenerationNotMatch", -1)) == generation:
            return 304, b"", {}
        if self.command == "DELETE":
            del self.server.objects[name]
            return 204, b"", {}
        if self.command != "GET":
            self.server.objects[name] = next(self.server.generations), body
        if query.get("alt") != "media":
            return 200, self.describe_object(name), {}
        headers = {"x-goog-generation": generation, "x-goog-metageneration": 1}
        if not (byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, headers
        start, stop = int(byte_range[1]), min(int(byte_range[2] or len(content)) + 1, len(content))
        if start >= len(content):
            return 416, None, {}
        return 206, content[start:stop], headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(content)}"}

    def list_objects(self, prefix, delimiter):
        suffixes = [name.removeprefix(prefix) for name in sorted(self.server.objects) if name.startswith(prefix)]
        nested = {suffix for suffix in suffixes if delimiter and delimiter in suffix}
        return {
            "kind": "storage#objects",
            "items": [self.describe_object(prefix + suffix) for suffix in suffixes if suffix not in nested],
            "prefixes": sorted({prefix + suffix.partition(delimiter)[0] + delimiter for suffix in nested}),
        }

    def describe_object(self, name):
        generation, content = self.server.objects[name]
        return {"bucket": BUCKET, "name": name, "size": str(len(content)), "generation": str(generation)}
