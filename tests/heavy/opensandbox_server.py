"""A stand-in for an OpenSandbox server, whose real one needs Docker or Kubernetes.

It serves the parts of the lifecycle and execd APIs that the launcher uses. A sandbox is a Python
environment without stepwire and a /tmp of its own. Each command runs in its own process
namespace, so killing a sandbox ends all that it started. The network is shared.
"""

import email
import json
import os
import re
import secrets
import subprocess
import sys
import threading
from datetime import datetime, timedelta, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from tests.heavy.pythons import make_python

API_KEY = "a key for the stand-in"


class Refusal(Exception):
    """Its arguments are a status, a code and a message."""


def now():
    return datetime.now(timezone.utc)


class Sandbox:
    def __init__(self, request, folder, projects):
        self.id, self.request, self.folder = folder.name, request, folder
        self.created, self.state, self.reason = now(), "Running", None
        self.expires = self.created + timedelta(seconds=request["timeout"])
        self.access_token, self.commands, self.renewals = secrets.token_hex(8), {}, 0
        (folder / "tmp").mkdir(parents=True)
        self.python = make_python(folder / "python", projects)

    def describe(self):
        return {
            "id": self.id,
            "status": {"state": self.state} | ({"reason": self.reason} if self.reason else {}),
            "metadata": self.request.get("metadata", {}),
            "entrypoint": self.request["entrypoint"],
            "createdAt": self.created.isoformat(),
            "expiresAt": self.expires.isoformat(),
        }

    def run(self, command, variables):
        name, tmp = secrets.token_hex(8), self.folder / "tmp"
        # Its Python, and what that links to, may be under the /tmp that is about to be hidden.
        needed = [Path(path).resolve() for path in (self.folder, sys.prefix, sys.base_prefix)]
        kept = {path.parts[2] for path in needed if path.is_relative_to("/tmp")}
        script = """set -e; command=$1 tmp=$2; shift 2
            for name; do mkdir -p "$tmp/$name"; mount --bind "/tmp/$name" "$tmp/$name"; done
            mount --rbind "$tmp" /tmp; cd /; set +e; sh -c "$command"; exit"""
        unshare = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"
        path = {"PATH": f"{self.python.parent}:{os.defpath}", "HOME": "/tmp"}
        with open(self.folder / f"{name}.log", "wb") as log:
            process = subprocess.Popen(
                [*unshare, "sh", "-c", script, "sandbox", command, tmp, *kept],
                env={**path, **variables, **self.request.get("env", {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.commands[name] = command, process
        return name

    def end(self, reason):
        if self.state in ("Pending", "Running"):
            self.state, self.reason = "Terminated", reason
        for _, process in list(self.commands.values()):
            process.kill()
            process.wait()


class StandIn(ThreadingHTTPServer):
    """`images` gives the projects in each. `variables` are in every sandbox's environment."""

    def __init__(self, folder, images, variables):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.images, self.variables = folder, images, variables
        self.domain = f"127.0.0.1:{self.server_port}"
        self.sandboxes, self.shortest_timeout = {}, 60
        # As on Docker's host network, where every sandbox's address leads to the first.
        self.host_network = False
        self.first_state, self.pending_has_address = "Running", False
        # Called with each route's name, before and after it is served. They may block or refuse.
        self.before = self.after = lambda route: None
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def service_actions(self):
        for sandbox in self.running():
            if now() > sandbox.expires:
                sandbox.end("ttl_expiry")

    def running(self):
        return [each for each in list(self.sandboxes.values()) if each.state == "Running"]

    def close(self):
        self.shutdown()
        self.server_close()
        for sandbox in self.running():
            sandbox.end("user_delete")


_ONE, _EXECD = "/v1/sandboxes/([^/]+)", "/sandboxes/([^/]+)/port/44772"
_ROUTES = {
    "create": "POST /v1/sandboxes",
    "list": "GET /v1/sandboxes",
    "get": f"GET {_ONE}",
    "delete": f"DELETE {_ONE}",
    "renew": f"POST {_ONE}/renew-expiration",
    "endpoint": rf"GET {_ONE}/endpoints/(\d+)",
    "ping": f"GET {_EXECD}/ping",
    "upload": f"POST {_EXECD}/files/upload",
    "run": f"POST {_EXECD}/command",
    "status": f"GET {_EXECD}/command/status/([^/]+)",
    "logs": f"GET {_EXECD}/command/([^/]+)/logs",
}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _serve(self):
        url = urlsplit(self.path)
        self.query, self.body = dict(parse_qsl(url.query)), self._read_body()
        try:
            status, content, headers = self._route(url.path)
        except Refusal as refusal:
            status, code, message = refusal.args
            content, headers = {"code": code, "message": message}, {}
        if isinstance(content, dict):
            content, headers = json.dumps(content).encode(), {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        try:
            self.end_headers()
            self.wfile.write(content)
        except ConnectionError:
            pass  # the trainer has been killed

    do_GET = do_POST = do_DELETE = _serve

    def _read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _route(self, path):
        for route, pattern in _ROUTES.items():
            if found := re.fullmatch(pattern, f"{self.command} {path}"):
                self.server.before(route)
                answer = getattr(self, f"_{route}")(*self._admit(path, *found.groups()))
                self.server.after(route)
                return answer
        raise Refusal(404, "NOT_FOUND", f"no route for {self.command} {path}")

    def _admit(self, path, name=None, *rest):
        lifecycle = path.startswith("/v1/")
        if lifecycle and self.headers["OPEN-SANDBOX-API-KEY"] != API_KEY:
            raise Refusal(401, "UNAUTHORIZED", "the API key is wrong")
        if name is None:
            return ()
        sandbox = self.server.sandboxes.get(name)
        if sandbox is None or not (lifecycle or sandbox.state == "Running"):
            raise Refusal(404, "NOT_FOUND", f"there is no sandbox {name}")
        if not lifecycle and self.headers["X-EXECD-ACCESS-TOKEN"] != sandbox.access_token:
            raise Refusal(401, "UNAUTHORIZED", "the access token is wrong")
        return sandbox, *rest

    def _create(self):
        request, server = json.loads(self.body), self.server
        if request["timeout"] < server.shortest_timeout:
            raise Refusal(400, "INVALID_REQUEST", "timeout is too short")
        if not request.get("entrypoint") or "resourceLimits" not in request:
            raise Refusal(400, "INVALID_REQUEST", "entrypoint and resourceLimits are required")
        image = request["image"]["uri"]
        if image not in server.images:
            raise Refusal(400, "IMAGE_PULL_FAILED", f"there is no image {image}")
        sandbox = Sandbox(request, server.folder / secrets.token_hex(6), server.images[image])
        sandbox.state = server.first_state
        server.sandboxes[sandbox.id] = sandbox
        return 202, sandbox.describe(), {}

    def _list(self):
        wanted = dict(parse_qsl(self.query.get("metadata", "")))
        every = [sandbox.describe() for sandbox in list(self.server.sandboxes.values())]
        items = [each for each in every if wanted.items() <= each["metadata"].items()]
        page, size = int(self.query.get("page", 1)), 2  # small, so that paging is exercised
        pages = -(-len(items) // size)
        pagination = {"page": page, "pageSize": size, "totalItems": len(items)}
        pagination |= {"totalPages": pages, "hasNextPage": page < pages}
        return 200, {"items": items[(page - 1) * size :][:size], "pagination": pagination}, {}

    def _get(self, sandbox):
        return 200, sandbox.describe(), {}

    def _delete(self, sandbox):
        sandbox.end("user_delete")
        return 204, b"", {}

    def _renew(self, sandbox):
        expires = datetime.fromisoformat(json.loads(self.body)["expiresAt"].replace("Z", "+00:00"))
        if sandbox.state != "Running":
            raise Refusal(409, "CONFLICT", "the sandbox is not running")
        if expires <= max(now(), sandbox.expires):
            raise Refusal(400, "INVALID_REQUEST", "expiresAt must be after the current one")
        sandbox.expires, sandbox.renewals = expires, sandbox.renewals + 1
        return 200, {"expiresAt": expires.isoformat()}, {}

    def _endpoint(self, sandbox, port):
        if sandbox.state in ("Pending", "Failed") and not self.server.pending_has_address:
            raise Refusal(404, "KUBERNETES::POD_IP_NOT_AVAILABLE", "the pod has no address yet")
        if self.server.host_network:
            sandbox = next(iter(self.server.sandboxes.values()))
        endpoint = f"{self.server.domain}/sandboxes/{sandbox.id}/port/{port}"
        headers = {"X-EXECD-ACCESS-TOKEN": sandbox.access_token}
        return 200, {"endpoint": endpoint, "headers": headers}, {}

    def _ping(self, sandbox):
        return 200, b"", {}

    def _upload(self, sandbox):
        header = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
        parts = email.message_from_bytes(header + self.body).get_payload()
        for metadata, file in zip(parts[::2], parts[1::2], strict=True):
            metadata = json.loads(metadata.get_payload(decode=True))
            path = sandbox.folder / "tmp" / Path(metadata["path"]).relative_to("/tmp")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(file.get_payload(decode=True))
            path.chmod(int(str(metadata["mode"]), 8))
        return 200, b"", {}

    def _run(self, sandbox):
        request = json.loads(self.body)
        if not request.get("background"):
            raise Refusal(400, "INVALID_REQUEST", "the stand-in runs only background commands")
        name = sandbox.run(request["command"], {**self.server.variables, **request.get("envs", {})})
        events = {"type": "init", "text": name}, {"type": "execution_complete", "execution_time": 0}
        stamp = {"timestamp": int(now().timestamp() * 1000)}
        stream = "".join(f"data: {json.dumps(event | stamp)}\n\n" for event in events)
        return 200, stream.encode(), {"Content-Type": "text/event-stream"}

    def _status(self, sandbox, name):
        command, process = sandbox.commands[name]
        code = process.poll()
        status = {"id": name, "content": command, "running": code is None, "exit_code": code}
        return 200, status, {}

    def _logs(self, sandbox, name):
        text = (sandbox.folder / f"{name}.log").read_bytes()
        cursor = max(0, text.count(b"\n") - 1)
        return 200, text, {"Content-Type": "text/plain", "EXECD-COMMANDS-TAIL-CURSOR": cursor}
