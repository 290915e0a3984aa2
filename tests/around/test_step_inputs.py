import pytest

from trainctl.agent.steps.reads import reads_of

CODE = {
    "train.py": "",
    "pyproject.toml": "",
    "uv.lock": "",
    "env/all.txt": "-r base.txt",
    "env/base.txt": "torch",
    "install.sh": "pip install -r env/all.txt $EXTRA",
    "build.sh": "cd kernels && make -j",
}


@pytest.mark.parametrize(
    ("script", "files"),
    [
        ("pip install torch", ()),
        ("apt-get install -y make cmake python3 gcc", ()),
        ("python3.11 -m venv env2 && . env2/bin/activate", ()),
        ("python -m pip install -e .", ["pyproject.toml"]),
        ("uv sync --frozen", ["pyproject.toml", "uv.lock"]),
        ("bash install.sh", ["install.sh", "env/all.txt", "env/base.txt"]),
        ("pip install .", CODE),
        ("sh build.sh", CODE),
        ("make", CODE),
        ("MAX_JOBS=4 python setup.py build_ext", CODE),
        ("if true; then ./gen.py; fi", CODE),
    ],
)
def test_what_a_step_without_inputs_is_taken_to_read(tmp_path, script, files):
    (tmp_path / "env").mkdir()
    for name, text in CODE.items():
        (tmp_path / name).write_text(text)
    reads = reads_of(script, str(tmp_path), ".", frozenset(CODE))
    assert reads.files == set(files)
    assert ("EXTRA" in reads.words) == ("install.sh" in script)
