"""scikit-build-core drives CMake. All metadata is in pyproject.toml."""

from setuptools import setup
from setuptools.command.bdist_wheel import bdist_wheel


class WheelForAnyPython(bdist_wheel):
    """The runtime does not use Python's C API."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    cmake_source_dir=".",
    cmake_install_dir="tvm_cudnn_int8/lib",
    cmdclass={"bdist_wheel": WheelForAnyPython},
)
