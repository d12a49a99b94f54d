"""Packaging: the Python code, the compiled kernels, and `hvd_rasa.pth` at the top."""

import platform
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_py import build_py

HERE = Path(__file__).parent
START_UP_HOOK = "hvd_rasa.pth"

KERNELS = Path("hvd_rasa/kernels/native")
INSTRUCTION_SETS = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512dq", "-mfma"]


def kernels(name: str, flags: list) -> Extension:
    """A plain shared library, which hvd_rasa/kernels/library.py loads with ctypes."""
    tuning = ["-O3", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast", "-g0"]
    return Extension(
        f"hvd_rasa.kernels._{name}",
        sources=sorted(map(str, KERNELS.glob("*.cc"))),
        depends=[str(KERNELS / "simd.h")],
        extra_compile_args=["-std=c++17", "-fopenmp", "-fvisibility=hidden", *tuning, *flags],
        extra_link_args=["-fopenmp"],
    )


class BuildWithStartUpHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel ignores build_lib: its files are staged in install_lib.
        editable = getattr(self, "editable_mode", False)
        top = self.get_finalized_command("install").install_lib if editable else self.build_lib
        self.mkpath(top)
        self.copy_file(str(HERE / START_UP_HOOK), str(Path(top) / START_UP_HOOK))


setup(
    name="hvd-rasa",
    version="0.1.0",
    description="Parallel training for Rasa, TensorFlowASR and Keras, on Horovod",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.8",
    packages=find_packages(include=["hvd_rasa", "hvd_rasa.*"]),
    package_data={"hvd_rasa": ["py.typed"]},
    ext_modules=[kernels(name, flags) for name, flags in INSTRUCTION_SETS.items()],
    install_requires=["mpi4py>=3.1", "numpy", "psutil", "cloudpickle"],
    extras_require={
        # Not required, or pip would put it over a `tensorflow-cpu` that is installed.
        "tensorflow": ["tensorflow>=2.12"],
        # It is compiled against the TensorFlow that is installed: see `hvd-rasa build-horovod`.
        "horovod": ["horovod==0.28.1"],
        "test": ["pytest"],
    },
    entry_points={"console_scripts": ["hvd-rasa = hvd_rasa.cli.main:main"]},
    cmdclass={"build_py": BuildWithStartUpHook},
)
