import subprocess
import sys

SLOW_IMPORTS = {"jax", "numpy", "pandas", "matplotlib", "PIL", "tensorflow_datasets", "tensorflow", "orbax", "onnx"}


def get_slow_imports(code):
    script = f"import sys, jaxdigits as jd\n{code}\nprint(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    return SLOW_IMPORTS & set(output.split())


def test_help_triggers_no_slow_import():
    assert get_slow_imports("from jaxdigits.cli import app; app(['--help'], standalone_mode=False)") == set()


def test_public_names_import_only_jax_and_numpy():
    assert get_slow_imports("[getattr(jd, name) for name in jd.__all__]") <= {"jax", "numpy"}
