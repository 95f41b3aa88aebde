"""Runs the `hiradix` program in this process."""

import contextlib
import io
import sys
from typing import NamedTuple
from unittest import mock

from hiradix._cli import main


class Result(NamedTuple):
    code: int
    stdout: str
    stderr: str


def run_command(*arguments):
    with (
        mock.patch.object(sys, "argv", ["hiradix", *arguments]),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        try:
            main()
        except SystemExit as ending:
            code = ending.code or 0
    if isinstance(code, str):  # Python would print it, and exit with 1.
        return Result(1, stdout.getvalue(), stderr.getvalue() + code)
    return Result(code, stdout.getvalue(), stderr.getvalue())
