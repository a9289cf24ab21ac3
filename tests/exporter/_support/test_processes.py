import os
import select

import pytest

from exporter._support import processes
from exporter.errors import RuntimeUnavailable


def test_input_output_and_log_are_kept_apart_only_on_request():
    words = ["sh", "-c", "cat; echo remark >&2; exit 3"]
    assert processes.run(words, stdin=b"data ") == processes.Finished(3, "data remark\n")
    apart = processes.run(words, stdin=b"\xff", separate_stdout=True, log_limit=5)
    assert apart == processes.Finished(3, "mark\n", b"\xff")


def test_a_signal_is_a_negative_status():
    assert processes.run(["sh", "-c", "kill -KILL $$"]).status == -9


@pytest.mark.parametrize("detached", [False, True])
def test_stopping_a_program_ends_what_it_started(detached):
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as printed:
        with open(write_end, "wb") as log:
            process = processes.start(["sh", "-c", "sleep 600 & echo started; wait"], log, detached=detached)
        assert printed.readline() == b"started\n"
        assert processes.wait(process, 0) is None
        processes.stop(process)
        # The pipe ends only when `sleep`, which holds it too, has ended.
        assert select.select([printed], [], [], 60)[0] and printed.read() == b""
    assert process.returncode == -9


def test_a_missing_program_is_named():
    with pytest.raises(RuntimeUnavailable, match="cannot start /no/such/program: No such file"):
        processes.run(["/no/such/program"])
