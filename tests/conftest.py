import functools
import os

import pytest

pytest.register_assert_rewrite("support")

from support import families, gpu, models, packwise, vision, wide_model

# Most tests expect the CPU's bits, on a machine with a GPU too.
os.environ["PACKWISE_DEVICE"] = "cpu"
# Triton reads this once, and torch may import it for any test.
if not gpu.ON_CARD:
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def smollm2_checkpoint():
    """The folder of the original safetensors checkpoint."""
    return models.checkpoint(models.SMOLLM2)


@pytest.fixture(scope="session")
def smollm2_q4_1():
    """A GGUF file that we did not write."""
    return models.foreign_smollm2()


@pytest.fixture(scope="session")
def smollm2_q8_0(smollm2_checkpoint, tmp_path_factory):
    """Our conversion of the checkpoint."""
    path = tmp_path_factory.mktemp("smollm2") / "SmolLM2-135M-Instruct-Q8_0.gguf"
    packwise("convert", smollm2_checkpoint, "-o", path, "--type", "Q8_0")
    return path


@pytest.fixture(scope="session")
def shaped(tmp_path_factory):
    """Gives the path of a Q4_K_M file of random weights, by the name of its shape."""
    from support import shaped_model

    folder = tmp_path_factory.mktemp("shaped")

    def write(name):
        if not (path := folder / f"{name}.gguf").exists():
            shaped_model.write(name, str(path), "Q4_K_M", 0)
        return path

    return write


@pytest.fixture(scope="session")
def family_gguf(tmp_path_factory):
    """Gives the path of a family's tiny Q8_0 file, by the name of its case. Its `checkpoint` lies beside it."""
    paths = {}

    def convert(name):
        if name not in paths:
            paths[name] = gpu.converted(families.CASES[name], tmp_path_factory.mktemp(name), "Q8_0")
        return paths[name]

    return convert


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Gives a tiny model that sees, by the name of its case; see `vision.converted`."""
    cases = vision.CASES | vision.VARIANTS
    return functools.cache(lambda name: vision.converted(cases[name], tmp_path_factory.mktemp("seeing")))


@pytest.fixture(scope="session")
def smolvlm(tmp_path_factory):
    """Our Q8_0 conversion of the trained SmolVLM, with its projector beside it."""
    path = tmp_path_factory.mktemp("smolvlm") / "SmolVLM-256M-Instruct-Q8_0.gguf"
    packwise("convert", vision.smolvlm_checkpoint(), "-o", path)
    return path


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    """A folder of odd and damaged files, and what should come of each."""
    from support import awkward_files

    folder = tmp_path_factory.mktemp("awkward")
    return folder, awkward_files.write_cases(folder)


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """A folder with `checkpoint` (see support.wide_model), its conversion `f16.gguf`, and `text.txt` to measure on."""
    folder = tmp_path_factory.mktemp("wide")
    packwise("convert", wide_model.save(folder / "checkpoint"), "-o", folder / "f16.gguf", "--type", "F16")
    (folder / "text.txt").write_text(wide_model.TEXT + "\n")
    return folder
