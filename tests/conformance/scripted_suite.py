"""A suite that does what its options say, so that the machinery can be tested without PyTorch."""

import errno
import itertools
import os
import time
from pathlib import Path

from conformance.jobs import Item
from conformance.results import Reproducer, Verdict


class Runtime:
    def compile(self, folder, options):
        return list


def plan(job):
    numbers = range(job.options["items"]) if "items" in job.options else itertools.count()
    return (Item(f"case{number}", {"number": number}) for number in numbers)


def run(item, context):
    options, number = context.job.options, item.data["number"]
    fields = {"operators": (f"op{number % 3}",), "dtype": "float32", "mode": "forward"}
    context.begin(item.name, **fields)
    if "log" in options:
        with open(options["log"], "a") as log:
            print(item.name, os.getpid(), file=log)
    action = options.get(item.name, "pass")
    if action == "abort":
        os.abort()
    if action == "raise":
        raise KeyError("a bug in the suite")
    if action == "fill" and not Path(options["gate"]).exists():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    while action == "wait" and not Path(options.get("gate", "no such file")).exists():
        time.sleep(0.02)
    time.sleep(options.get("pause", 0))
    verdict = Verdict("pass" if action in ("wait", "fill") else action)
    source = f"# {item.name} {'.' * (100 - number)}"
    reproducer = Reproducer(source, ("cat", "{folder}/model.py"), {"data/bytes": bytes([number % 256])})
    yield context.result(item.name, verdict, reproducer=reproducer if verdict.is_failure else None, **fields)
