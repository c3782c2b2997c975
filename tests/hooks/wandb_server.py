"""As much of W&B's server as one run needs, on loopback."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    """It keeps one run's rows and summary, and can be made to refuse them, or everything."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.rows = []
        self.summary = "{}"
        self.run_id = None
        self.is_down = False
        self.is_down_for_rows = False

    def answer_query(self, request):
        if "upsertBucket" in request["query"]:
            self.run_id = request["variables"].get("name") or self.run_id
            project = {"id": "p", "name": "p", "entity": {"id": "e", "name": "e"}}
            bucket = {"id": "b", "name": self.run_id, "project": project}
            return {"upsertBucket": {"bucket": bucket}}
        if "createRunFiles" in request["query"]:
            return {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": []}}
        if "RunResumeStatus" in request["query"] and self.run_id:
            bucket = {
                "id": "b",
                "name": self.run_id,
                "summaryMetrics": self.summary,
                "historyLineCount": len(self.rows),
                "historyTail": json.dumps([json.dumps(row) for row in self.rows[-1:]]),
                "logLineCount": 0,
                "eventsLineCount": 0,
                "eventsTail": "[]",
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return {"model": {"id": "p", "name": "p", "bucket": bucket}}
        return {"viewer": {"id": "v", "entity": "e", "username": "e"}}

    def store(self, files):
        history = files.get("wandb-history.jsonl", {"content": []})
        self.rows += map(json.loads, history["content"])
        if "wandb-summary.json" in files:
            self.summary = files["wandb-summary.json"]["content"][-1]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        if self.server.is_down:
            self._reply(503, {})
        elif self.path == "/graphql":
            self._reply(200, {"data": self.server.answer_query(json.loads(body))})
        elif not self.path.endswith("/file_stream"):
            self._reply(404, {})
        elif self.server.is_down_for_rows:
            self._reply(503, {})
        else:
            self.server.store(json.loads(body).get("files") or {})
            self._reply(200, {})

    def _reply(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def wandb_server():
    with WandbServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
