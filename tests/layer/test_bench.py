"""`vllm-hijack bench`: what it reports. How fast anything is, is for the benchmarks to show."""

import json

import pytest

from support.process import cli


def test_the_report_is_alone_on_stdout_and_progress_is_on_stderr(tiny):
    sizes = ("--sequences", "1, 3", "--prompt-tokens", "8", "--new-tokens", "4", "--rounds", "2")
    done = cli("bench", tiny("llama"), *sizes, "--json", check=True)
    measured = json.loads(done.stdout)
    assert "Measuring: 100%" in done.stderr
    assert (measured["profile"], measured["dtype"]) == ("cpu", "float32")
    assert measured["peak_memory"] > 2**27
    assert [case["sequences"] for case in measured["cases"]] == [1, 3]
    assert all(value > 0 for case in measured["cases"] for value in case.values())


def test_a_run_that_the_model_cannot_hold_is_refused_by_name(tiny):
    done = cli("bench", tiny("llama"), "--prompt-tokens", "250")
    assert done.returncode == 1
    assert done.stderr.endswith("context of 256. Lower --prompt-tokens or --new-tokens.\n")


@pytest.mark.parametrize("option", ["--sequences=1,", "--new-tokens=1", f"--rounds={'9' * 5000}"])
def test_a_bad_number_is_bad_usage(option):
    done = cli("bench", "any", option)
    assert done.returncode == 2
    assert "is no number from" in done.stderr
