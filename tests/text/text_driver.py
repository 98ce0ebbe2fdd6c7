"""The client of driver.cc, and the references that its answers are compared with."""

import json
import os
import subprocess
from datetime import datetime
from pathlib import Path

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

ROOT = Path(__file__).resolve().parents[2]
TINY_MODEL = ROOT / "models/tiny-glm-dsa"


class Refused(Exception):
    """winnow threw an Error."""


class Driver:
    def __init__(self):
        program = ROOT / os.environ.get("WINNOW_BUILD_DIR", "build") / "tests/text_driver"
        self.process = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def call(self, call, folder, **fields):
        self.process.stdin.write(json.dumps({"call": call, "folder": str(folder), **fields}).encode() + b"\n")
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        assert line, f"the driver died with status {self.process.wait()}"
        reply = json.loads(line)
        if "error" in reply:
            raise Refused(reply["error"])
        return reply["result"]

    def encode(self, folder, text, add_special_tokens=False):
        return self.call("encode", folder, text=text, add_special_tokens=add_special_tokens)

    def render(self, source, messages=(), tools=None, add_generation_prompt=True, folder=TINY_MODEL, **kwargs):
        """Without a source, renders the folder's own template."""
        fields = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        return self.call("render", folder, source=source, kwargs=kwargs, **fields)


def reference_template(source):
    """`source` in jinja2, configured as transformers does."""

    def tojson(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)

    def raise_exception(message):
        raise jinja2.TemplateError(message)

    extensions = ["jinja2.ext.loopcontrols"]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = tojson
    environment.globals.update(raise_exception=raise_exception, strftime_now=datetime.now().strftime)
    return environment.from_string(source)


def outcome(function, *args, failure=Exception, **kwargs):
    """What the call returns, or None if it raises `failure`."""
    try:
        return function(*args, **kwargs)
    except failure:
        return None
