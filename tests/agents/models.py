"""Mock models. Each has its agent take the same steps, and speaks its own API's streaming format.

A call's id holds its step's number, so a request says by itself which step is next.
"""

import json
import re
import uuid

TASK = "Use the ms package to parse durations"
DONE = "Durations are now parsed by ms, and the change is committed."
SOURCE = 'const ms = require("ms");\n\nconsole.log(ms(process.argv[2]));\n'
COMMANDS = [
    ("Install the package", "npm install ms"),
    (
        "Try it, and commit",
        'node index.js 2h && git add --all && git commit --quiet -m "Parse durations with ms"',
    ),
]


def next_step(text):
    return 1 + max(map(int, re.findall(r"step_(\d+)", text)), default=-1)


def claude(request, project):
    path = f"{project}/index.js"
    steps = [("Read", {"file_path": path}), ("Write", {"file_path": path, "content": SOURCE})]
    steps += [("Bash", {"command": line, "description": why, "timeout": 600000}) for why, line in COMMANDS]
    said = json.dumps(request["messages"])
    is_task = TASK in said and any(tool["name"] == "Bash" for tool in request.get("tools", []))
    if is_task and (step := next_step(said)) < len(steps):
        name, arguments = steps[step]
        block = {"type": "tool_use", "id": f"toolu_step_{step}", "name": name, "input": {}}
        delta, stop = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}, "tool_use"
    else:
        block = {"type": "text", "text": ""}
        delta, stop = {"type": "text_delta", "text": DONE if is_task else "OK"}, "end_turn"
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{len(said)}", "type": "message", "role": "assistant", "model": request["model"]}
    return [
        {"type": "message_start", "message": {**message, "content": [], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
        {"type": "message_stop"},
    ]


def codex(request):
    added = "".join(f"+{line}\n" for line in SOURCE.splitlines())
    patch = f"*** Begin Patch\n*** Add File: index.js\n{added}*** End Patch\n"
    steps = [f"apply_patch <<'END'\n{patch}END", *(line for _, line in COMMANDS)]
    said = json.dumps(request.get("input", []))
    step = next_step(said)
    last = json.dumps([it for it in request.get("input", []) if it["type"] == "function_call_output"][-1:])
    # A command that takes long returns early, with a session to wait on.
    if session := re.search(r"Process running with session ID (\d+)", last):
        arguments = {"session_id": int(session[1]), "yield_time_ms": 30000}
        items = [codex_call("write_stdin", arguments, f"step_{step - 1}_{uuid.uuid4().hex}")]
    elif request.get("generate") is False:
        items = []
    elif (step or TASK in said) and step < len(steps) and "schema" not in json.dumps(request.get("text")):
        items = [codex_call("exec_command", {"cmd": steps[step], "yield_time_ms": 30000}, f"step_{step}")]
    else:
        content = [{"type": "output_text", "text": DONE if step else "OK"}]
        items = [{"type": "message", "id": "msg_1", "role": "assistant", "content": content}]
    response = {"id": "resp_1", "usage": {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}}
    return [
        {"type": "response.created", "response": {"id": response["id"]}},
        *({"type": "response.output_item.done", "item": item} for item in items),
        {"type": "response.completed", "response": response},
    ]


def codex_call(name, arguments, call):
    return {"type": "function_call", "name": name, "arguments": json.dumps(arguments), "call_id": call}


def gemini(request):
    steps = [("write_file", {"file_path": "index.js", "content": SOURCE})]
    steps += [("run_shell_command", {"command": line, "description": why}) for why, line in COMMANDS]
    step = json.dumps(request["contents"]).count('"functionResponse"')
    if not request.get("tools"):
        # The CLI asks a small model which large one should answer.
        part = {"text": json.dumps({"complexity_reasoning": "small", "complexity_score": 1})}
    elif step < len(steps):
        part = {"functionCall": {"name": steps[step][0], "args": steps[step][1]}}
    else:
        part = {"text": DONE}
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    return {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 1, "totalTokenCount": 2}}
