"""What goes out with the binary: completions, the library example, the release workflow and the figures."""

import subprocess

import pytest

import quality_report
import speed_report
from support import BINARY, ROOT, TOOLS, packwise, tools


def test_bash_completes_commands_and_flags():
    script = packwise("completions", "bash").stdout
    for words, expected in [("packwise ben", "bench"), ("packwise bench --dep", "--depth")]:
        *_, previous, current = words.split()
        ask = f"COMP_WORDS=({words}); COMP_CWORD={words.count(' ')}; _packwise packwise {current} {previous}"
        command = f'{script}\n{ask}; echo "${{COMPREPLY[@]}}"'
        assert subprocess.run(["bash"], input=command, capture_output=True, text=True, check=True).stdout.split() == [
            expected
        ]


@pytest.mark.parametrize("shell", ["zsh", "fish", "powershell", "elvish"])
def test_other_shells_get_a_script(shell):
    assert "kv-type" in packwise("completions", shell).stdout


def test_the_rust_example_answers_as_the_command_does(smollm2_q8_0):
    question = "Why is the sky blue?"
    answer = subprocess.check_output([BINARY.parent / "examples" / "generate", smollm2_q8_0, question], text=True)
    assert answer.strip() == packwise("run", smollm2_q8_0, question, "--temp", 0, "-n", 64).stdout.strip()


def test_the_release_workflow_passes_actionlint():
    command = [tools.program(TOOLS / "actionlint/bin/actionlint"), ROOT / ".github" / "workflows" / "release.yml"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize("report", [speed_report, quality_report])
def test_the_chart_and_tables_show_the_recorded_results(report):
    current = tuple(path.read_text("utf-8") for path in (report.PAGE, report.CHART))
    assert current == report.page_and_chart(), f"run tools/{report.__name__}.py"
