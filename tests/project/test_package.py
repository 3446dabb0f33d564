"""The package as users get it, and with the programs that they use it with."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import zipfile

import pytest
import torch

from support import BINARY, ROOT, TOOLS, door, packwise

SOURCES = os.environ | {"PYTHONPATH": str(ROOT / "python")}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", check=False, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


def install(requirement, folder):
    """The `bin` folder of a new environment with packwise in it. It borrows this one's torch and transformers."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    next(folder.glob("lib/python*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    # pip builds under TMPDIR. There, cargo finds the same configuration files above it as it does for the checkout.
    target = BINARY.parents[1]
    (target / "tmp").mkdir(exist_ok=True)
    building = os.environ | {"CARGO_TARGET_DIR": str(target), "TMPDIR": str(target / "tmp"), "PATH": path}
    options = ("--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed")
    run(folder / "bin" / "python", "-m", "pip", "install", *options, requirement, env=building)
    return folder / "bin"


def check_installed(scripts, model, folder):
    """Run the command and each page's first Python example, with its Hub repository replaced by a local file."""
    assert run(scripts / "packwise", "inspect", model, cwd=folder) == packwise("inspect", model).stdout
    assert subprocess.run([scripts / "packwise", "--nonsense"], capture_output=True, check=False).returncode == 2
    pages = [page.read_text() for page in (ROOT / "README.md", ROOT / "docs" / "transformers.md") if page.exists()]
    script = "import packwise\nprint(packwise.__file__)\n"
    for page in pages:
        example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
        example = re.sub(r'"[^"\n]+-GGUF"', json.dumps(str(model.parent)), example)
        script += re.sub(r'"[^"\n]+\.gguf"', json.dumps(model.name), example)
        script += "\nassert model.lm_head.kind == 'Q8_0'\n"
    output = run(scripts / "python", "-c", script, cwd=folder)
    assert output.startswith(str(scripts.parent))
    assert "Paris" in output


def test_a_built_wheel_runs_outside_the_checkout(smollm2_q4_1, tmp_path):
    any_system = ["--compatibility", "linux"] if sys.platform == "linux" else []
    run(sys.executable, "-m", "maturin", "build", "--release", *any_system, "-o", tmp_path, cwd=ROOT)
    [wheel] = tmp_path.glob("packwise-*-abi3-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        [library] = [name for name in archive.namelist() if name.endswith(".so")]
        assert b"libtorch" not in archive.read(library)
    check_installed(install(wheel, tmp_path / "environment"), smollm2_q4_1, tmp_path)


def test_an_install_from_a_git_url_runs_outside_the_checkout(smollm2_q4_1, tmp_path, monkeypatch):
    # The repository is a snapshot of the working tree, because its build shares the working tree's artifacts.
    repository, hook = tmp_path / "repository", tmp_path / "hooks" / "post-checkout"
    git = ("git", "--git-dir", repository / ".git", "--work-tree", ROOT)
    run("git", "init", repository)
    run(*git, "add", "--all")
    run(*git, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "--no-gpg-sign", "-nm", "Snapshot")
    # cargo would compile every crate again if pip's clone were newer than those artifacts.
    hook.parent.mkdir()
    hook.write_text("#!/bin/sh\ngit ls-files -z | xargs -0 touch -t 200001010000\n")
    hook.chmod(0o755)
    for name, value in {"COUNT": "1", "KEY_0": "core.hooksPath", "VALUE_0": str(hook.parent)}.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    check_installed(install(f"git+{repository.as_uri()}", tmp_path / "environment"), smollm2_q4_1, tmp_path)


def test_the_command_does_not_import_torch():
    code = "import sys, packwise.__main__; print('torch' in sys.modules)"
    assert run(sys.executable, "-c", code, env=SOURCES).strip() == "False"


def test_the_oldest_transformers_that_we_declare():
    oldest, folder = re.search(r"transformers>=([\d.]+)", (ROOT / "pyproject.toml").read_text())[1], TOOLS / "older"
    if not (folder / oldest).exists():
        pip = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--upgrade")
        run(*pip, "--target", folder / "partial", f"transformers=={oldest}")
        (folder / "partial").rename(folder / oldest)
    chosen = "fused_until or hidden_states or left_padded or generate_batch or disable or saves or device or original"
    arguments = ["-q", "tests/python/test_transformers.py", "tests/python/test_transformers_loading.py", "-k", chosen]
    code = f"import pytest, transformers as t; assert t.__version__ == {oldest!r}; exit(pytest.main({arguments}))"
    assert " passed" in run(sys.executable, "-c", code, env=os.environ | {"PYTHONPATH": str(folder / oldest)}, cwd=ROOT)


QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a banana"], "answer": 0},
    {"text": "Cats like to drink", "choices": ["Tuesday", "milk"], "answer": 1},
    {"text": "One, two, three,", "choices": ["spoon", "four"], "answer": 1},
]


def test_lm_evaluation_harness_scores_a_local_task(smollm2_q4_1, tmp_path):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    (tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "questions.json")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    with door.enabled():
        model = HFLM(str(smollm2_q4_1.parent), gguf_file=smollm2_q4_1.name, device="cpu", batch_size=4)
    assert model.model.lm_head.weight.dtype == torch.uint8
    manager = TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(model, tasks=[task], task_manager=manager, bootstrap_iters=0)
    assert results["results"]["local"]["acc,none"] == 1


def test_transformers_serve_gets_packed_weights(smollm2_q4_1, tmp_path):
    import openai
    import psutil

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    path = shutil.copy(smollm2_q4_1, tmp_path / "model.gguf")
    name, log = f"{tmp_path}:model.gguf", tmp_path / "log"
    command = [sys.executable, "-m", "packwise.transformers", "serve", name, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output:
        server = psutil.Popen(command, env=SOURCES | {"HF_HUB_OFFLINE": "1"}, stdout=output, stderr=output)
    try:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        request = {"model": name, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "temperature": 0}
        for _ in range(3000):
            assert server.poll() is None, log.read_text()
            try:
                reply = client.chat.completions.create(**request).choices[0].message.content
                break
            except openai.APIConnectionError:
                time.sleep(0.2)
        else:
            pytest.fail(log.read_text())
        assert reply == packwise("run", path, "Hello", "--temp", 0, "-n", 3).stdout.strip()
        # Only a packed model keeps the file mapped.
        mapped = [part.path for each in (server, *server.children(recursive=True)) for part in each.memory_maps()]
        assert str(path) in mapped
    finally:
        for process in (*server.children(recursive=True), server):
            process.kill()
        server.wait()
