"""Run a program only as far as its argument parser."""

import argparse
from unittest import mock

import pytest


class _Parsed(BaseException):
    pass


def parse(program):
    """The parser that `program()` builds, and the options that it reads. What would follow does not run."""

    def stopping(name):
        real = getattr(argparse.ArgumentParser, name)

        def stop(parser, *args, **kwargs):
            raise _Parsed(parser, real(parser, *args, **kwargs))

        return mock.patch.object(argparse.ArgumentParser, name, stop)

    with stopping("parse_args"), stopping("parse_intermixed_args"), pytest.raises(_Parsed) as parsed:
        program()
    return parsed.value.args


def parser_of(program):
    """The parser alone, so that the program needs no valid arguments."""

    def nothing(*args, **kwargs):
        return None

    with mock.patch.multiple(argparse.ArgumentParser, parse_args=nothing, parse_intermixed_args=nothing):
        return parse(program)[0]


def usages(parser):
    """`prog` and each of `prog --flag` and `prog --flag choice`, also for subcommands."""
    yield parser.prog
    for action in parser._actions:
        for flag in set(action.option_strings) - {"-h", "--help"}:
            yield f"{parser.prog} {flag}"
            yield from (f"{parser.prog} {flag} {choice}" for choice in action.choices or ())
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from usages(subparser)
