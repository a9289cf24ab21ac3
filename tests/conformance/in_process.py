"""Runs a job without workers, so that a test can plant faults and pass its own runtime."""

from conformance.harness.work import Context, get_suite


def run_here(job, runtime=None):
    """Run a job in this process. A `runtime` that is given is used as it is, without isolation."""
    suite, context = get_suite(job.suite), Context(job, runtime)
    try:
        for item in suite.plan(job):
            yield from suite.run(item, context)
    finally:
        context.close()
