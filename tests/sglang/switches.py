"""A test's side of rig/rig_switches.py."""

import json
from contextlib import contextmanager

import torch


class Switches:
    def __init__(self, folder):
        self.folder = folder

    @contextmanager
    def on(self, name, text=""):
        (path := self.folder / name).write_text(text)
        try:
            yield path
        finally:
            path.unlink()

    def with_draft_output(self, server, tokens, count):
        """The reply, and what the draft computed at the end of the prompt. No draft gives None."""
        with self.on("record") as path:
            reply = server.generate(tokens, count)
            lines = map(json.loads, path.read_text().split("\n")[:-1])
            found = (torch.tensor(values) for length, values in lines if length == len(tokens))
            return reply, next(found, None)
