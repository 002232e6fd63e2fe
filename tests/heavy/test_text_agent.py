"""grpo-in-sandbox's own Agent, with a scripted model on loopback and its commands in a client."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from grpo_in_sandbox import Agent, AgentArgs, LocalRuntime

from stepwire import BridgeServer
from stepwire.sandbox import BridgeRuntime
from tests.helpers.support import address
from tests.helpers.threads import Threads

NAME = "stepwire.sandbox:CommandEnv"
ANCESTORS = (
    "p=$$; while [ $p -gt 1 ]; do echo $p; p=$(sed -n 's/^PPid:\\s*//p' /proc/$p/status); done"
)


def bash(command):
    return "execute_bash", {"command": command}


def edit(command, path, **more):
    return "str_replace_editor", {"command": command, "path": path, **more}


TASK = [
    edit("create", "add.py", file_text="def add(a, b):\n    return a - b  # it's wrong"),
    bash("python3 -B -c 'import add; exit(add.add(2, 3) != 5)'"),
    edit("str_replace", "add.py", old_str="a - b  # it's wrong", new_str="a + b"),
    edit("insert", "add.py", insert_line=0, new_str="# é"),
    edit("view", "add.py"),
    bash("python3 -B -c 'import add; print(add.add(2, 3))' | tee answer; echo note >&2"),
]


@pytest.fixture
def solve(monkeypatch):
    """`solve(runtime, calls)` has the model make those calls, and returns what it was told."""
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    script, requests = [], []

    class Model(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            name, arguments = script.pop(0)
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"id": f"call{len(requests)}", "type": "function", "function": function}
            message = {"role": "assistant", "content": "", "tool_calls": [call]}
            choice = {"index": 0, "message": message, "finish_reason": "tool_calls"}
            body = json.dumps({"id": "1", "model": "scripted", "choices": [choice]}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def run(runtime, calls):
        script.extend([*calls, ("submit", {})])
        url = f"http://127.0.0.1:{server.server_port}/v1"
        arguments = AgentArgs("Code.", "{problem_statement}", "openai/scripted", url, quiet=True)
        trajectory = Agent(arguments).run(runtime, "Write add.py.")
        assert trajectory.steps[-1].observation == "<<< Finished >>>"
        return [m["content"] for m in requests[-1]["messages"] if m["role"] == "tool"]

    with HTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield run
        server.shutdown()


def test_the_agent_finishes_a_task_in_the_client_s_process_tree(solve, closing, client, tmp_path):
    server = closing(BridgeServer(1, listen=address("tcp")))
    kwargs = json.dumps({"workdir": str(tmp_path)})
    process = client(NAME, server.addresses[0], "--env-kwargs", kwargs)
    with BridgeRuntime(server) as runtime:
        told = solve(runtime, [*TASK, bash(f"{ANCESTORS} > ancestors")])
    assert process.wait(30) == 0
    assert "Error: Exit code 1" in told[1] and "[STDOUT]\n5\n" in told[5]
    assert (tmp_path / "answer").read_text() == "5\n"
    # Upwards from bash: the subreaper, the client, and only then this test, which started it.
    ancestors = list(map(int, (tmp_path / "ancestors").read_text().split()))
    assert ancestors[2:4] == [process.pid, os.getpid()]


def test_the_model_is_told_the_same_as_with_the_package_s_local_runtime(solve, tmp_path):
    with BridgeRuntime(launcher=Threads(NAME)) as runtime:
        assert solve(runtime, TASK) == solve(LocalRuntime(str(tmp_path)), TASK)


def test_the_editor_cannot_write_back_a_file_that_was_cut(solve, tmp_path):
    text = "".join(f"line_{number} = 0\n" for number in range(1000))
    (tmp_path / "long.py").write_text(text)
    launcher = Threads(NAME, 1, {"workdir": tmp_path, "max_output_bytes": 4096})
    with BridgeRuntime(launcher=launcher) as runtime:
        [told] = solve(runtime, [edit("str_replace", "long.py", old_str="line_0 ", new_str="x ")])
    assert "Error writing file" in told
    assert (tmp_path / "long.py").read_text() == text
