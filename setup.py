"""Builds the native module. Where that fails the package still installs, and runs its plans in Python."""

import sys
from glob import glob

import numpy
from setuptools import Extension, setup

native = Extension(
    "eagermesh.collectives._native",
    sources=sorted(glob("collectives/native/*.c")),
    depends=sorted(glob("collectives/native/*.h")),
    include_dirs=[numpy.get_include()],
    # A fused multiply-add would change a reduction's bits. Ignoring traps changes none, and lets loops vectorise.
    extra_compile_args=["-std=gnu11", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-fvisibility=hidden"],
    optional=True,
)

setup(ext_modules=[native] if sys.platform == "linux" else [])
