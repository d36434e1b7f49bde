"""The part of Confluent's Schema Registry API that serializers and streamer use."""

import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote, urlsplit
from uuid import UUID


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        """Register a schema, or look it up, which is the same here."""
        schema = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        subject = unquote(urlsplit(self.path).path.split("/")[2])
        schema_id = len(self.server.schemas) + 1
        identity = {"id": schema_id, "guid": str(UUID(int=schema_id)), "version": 1}
        self.server.schemas.append(schema | identity | {"subject": subject})
        self._send_json(200, self.server.schemas[-1])

    def do_GET(self):
        server = self.server
        server.authorizations.append(self.headers["Authorization"])
        match = re.match(r"/schemas/(id|guid)s/([^/?]+)|/(subject)s/([^/]+)/versions", self.path)
        if server.failure_status or not match:
            self._send_json(server.failure_status or 404, {"error_code": 404})
            return
        field, value = filter(None, match.groups())
        for schema in server.schemas:
            if str(schema[field]) == unquote(value):
                self._send_json(200, schema)
                return
        self._send_json(404, {"error_code": 40403, "message": "Schema not found"})

    def _send_json(self, status, document):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def run_schema_registry():
    """Yield a server with a `url`. While its `failure_status` is set, every read fails."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.schemas = []
        server.authorizations = []
        server.failure_status = None
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
