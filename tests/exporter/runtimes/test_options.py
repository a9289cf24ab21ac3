import pytest

from exporter._support.settings import choice, parse_options
from exporter.errors import UsageError
from exporter.runtimes.options import THREADS, TIMEOUT

MODE = choice("mode", ["F32", "BF16"])
DECLARED = [THREADS, TIMEOUT, MODE]


def test_values_defaults_and_flags():
    defaults = parse_options("chip", {}, DECLARED)
    assert [defaults[option] for option in DECLARED] == [None, 600, "F32"]
    given = parse_options("chip", {"threads": 2, "timeout": "0.5", "mode": "bf16", "x_a": 1}, DECLARED, "x_")
    assert [given[option] for option in DECLARED] == [2, 0.5, "BF16"]
    assert given.flags == {"x_a": "1"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"speed": "1"}, "chip has no option 'speed'; its options are threads, timeout, mode, x_*"),
        ({"threads": "-1"}, "the runtime option threads must be a number up to 4096, not '-1'"),
        ({"threads": "5000"}, "the runtime option threads must be a number up to 4096, not '5000'"),
        ({"timeout": "nan"}, "the runtime option timeout must be a positive number of seconds, not 'nan'"),
        ({"mode": "int8"}, "the runtime option mode must be one of F32, BF16, not 'int8'"),
    ],
)
def test_a_bad_option_is_named(given, message):
    with pytest.raises(UsageError) as caught:
        parse_options("chip", given, DECLARED, flag_prefix="x_")
    assert str(caught.value) == message
