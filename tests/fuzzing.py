"""Seeded damage to a parser's samples, under a cap on time and memory."""

import contextlib
import random
import re
import resource
import signal

import psutil
import pytest

from tfdist import UserError
from tfdist.console import muted

CPU_SECONDS, MEGABYTES = 3, 500
LONG = 50_000  # A quadratic step on a run of this length takes longer than the cap.
TOKENS = [*" \n\t,;:|.-+=#'\"\\/~()[]{}$%*09ex\0é²", "\r\n", "1e999", "nan", "null", "None", "-1", "9" * 30, "\u0663"]


class TooSlowError(BaseException):
    """No parser's `except Exception` can swallow it."""


@contextlib.contextmanager
def capped():
    """CPU time counts, so that a busy machine fails nothing."""

    def expire(*_):
        raise TooSlowError

    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    cap = psutil.Process().memory_info().vms + MEGABYTES * 2**20
    handler = signal.signal(signal.SIGPROF, expire)
    resource.setrlimit(resource.RLIMIT_AS, (cap if hard == resource.RLIM_INFINITY else min(cap, hard), hard))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
        signal.signal(signal.SIGPROF, handler)


def damaged(sample, words, rng, grow):
    """The sample after a few edits. With `grow`, one piece is repeated into a long run."""
    pieces = re.findall(r"\w+|\W", sample)
    for _ in range(1 if grow else rng.randint(1, 3)):
        place, start = rng.randrange(len(pieces)), rng.randrange(len(pieces))
        own = "".join(pieces[start : start + rng.randint(1, 6)]) or " "
        new = rng.choice([rng.choice(TOKENS), rng.choice(words or TOKENS), own, rng.choice(" \n1[") if grow else ""])
        pieces[place : place + rng.randint(0, 1)] = [new * (LONG // len(new)) if grow else new]
    return "".join(pieces)


def fuzz(parse, samples, words=(), *, edits=300, runs=40, refusal=UserError):
    """Every damaged sample must give a result or a refusal. `words` are pieces that mean something to this parser."""
    rng, results = random.Random(0), 0
    with muted():
        for sample in samples:
            parse(sample)
        for number in range(edits + runs):
            text = damaged(rng.choice(samples), words, rng, grow=number >= edits)
            try:
                with capped():
                    parse(text)
                results += 1
            except refusal:
                pass
            except (Exception, TooSlowError) as error:
                shortened = re.sub(r"(?s)(.{1,60}?)\1{99,}", r"\1\1\1...", text)
                pytest.fail(f"{error!r:.300} for {shortened!r:.2000}")
    assert results, "the damage is too heavy to reach the later steps"
