"""Packaging. Tool settings are in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_py import build_py

# Python runs this line at start-up, so the variable alone switches vllm_hijack on.
START_UP_HOOK = 'import os; os.environ.get("VLLM_HIJACK_PROFILE") and __import__("vllm_hijack")\n'

RELEASES = {
    "vllm062": "vllm==0.6.2",
    "vllm063": "vllm>=0.6.3,<=0.6.3.post1",  # verl takes only the first
    "vllm064": "vllm==0.6.4.post1",
    "vllm066": "vllm==0.6.6.post1",
    "vllm073": "vllm==0.7.3",
    "vllm085": "vllm==0.8.5.post1",
}
BESIDE_VLLM = [
    "pyarrow<21",  # later ones break the datasets that resolves here, then numpy 1.x
    "setuptools",  # triton imports it without declaring it
]
# vLLM 0.6.6 takes any later xgrammar, and fails on those of today.
BESIDE_ONE = {"vllm066": ["xgrammar<0.1.12; platform_machine == 'x86_64'"]}
# Beside these releases' torch, 5 works only while vllm_hijack is on. So it has to be asked for.
TRANSFORMERS = {"": "transformers>=4.45,<5", "-transformers5": "transformers>=5.27,<6"}
GUIDANCE = "llguidance>=1.9,<2; python_version >= '3.10'"

# A plain shared library, for ctypes: it uses nothing of Python's or torch's. Without a compiler
# the install goes on, and PyTorch ops run.
SOURCES = Path("vllm_hijack/ops/cpu/src")
KERNELS = Extension(
    "vllm_hijack.ops.cpu._kernels",
    sources=sorted(map(str, SOURCES.glob("*.c"))),
    depends=sorted(map(str, SOURCES.glob("*.h"))),
    extra_compile_args=[
        "-O3",
        "-g0",
        "-std=gnu11",
        "-fwrapv",
        "-ffp-contract=fast",
        "-fno-math-errno",
    ],
    libraries=["m"],
    optional=True,
    py_limited_api=True,
)


class BuildWithHook(build_py):
    """Put the start-up hook at the top of site-packages, where only code can place a file."""

    def run(self) -> None:
        super().run()
        # An editable wheel leaves the build folder out, and is packed from the install folder.
        editable = getattr(self, "editable_mode", False)
        folder = self.get_finalized_command("install").install_lib if editable else self.build_lib
        Path(folder, "vllm_hijack.pth").write_text(START_UP_HOOK)


setup(
    name="vllm-hijack",
    version="0.1.0",
    description="Versioned in-memory patches and hardware profiles for an old, unmodified vLLM",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.9",
    packages=[
        *find_packages(include=["vllm_hijack", "vllm_hijack.*"]),
        "vllm_hijack_patches",
        *(f"vllm_hijack_patches.{group}" for group in find_packages("patches")),
        "vllm_hijack_profiles",
    ],
    package_dir={
        "vllm_hijack": "vllm_hijack",
        "vllm_hijack_patches": "patches",
        "vllm_hijack_profiles": "profiles",
    },
    package_data={"vllm_hijack": ["py.typed", "ops/cpu/src/*"], "vllm_hijack_profiles": ["*.toml"]},
    # Floors are low so that installing vllm_hijack upgrades nothing in a deployment.
    install_requires=["wrapt>=1.14", "packaging>=20", "tomli>=1.1; python_version < '3.11'"],
    extras_require={
        **{
            release + suffix: [vllm, transformers, *BESIDE_VLLM, *BESIDE_ONE.get(release, ())]
            for release, vllm in RELEASES.items()
            for suffix, transformers in TRANSFORMERS.items()
        },
        "xla": ["torch-xla==2.4.0"],
        "xla25": ["torch-xla==2.5.1"],
        "xla26": ["torch-xla==2.6.0"],
        # From AWS's index. The floors are above PyPI's placeholders and below any deployment's.
        "neuron": ["torch-neuronx>=1.13.1", "transformers-neuronx>=0.12"],
        "guidance": [GUIDANCE],
        "bench": ["llama-cpp-python", "matplotlib"],
        "embedders": ["verl==0.2.0.post2", "lm-eval[api]==0.4.13; python_version >= '3.10'"],
        "dev": [
            "build",
            "httpx",
            "hypothesis",
            "hypothesis-jsonschema",
            "import-linter",
            "llguidance; python_version >= '3.10'",  # vLLM 0.8 pins an older one than `guidance`
            "mypy",
            "peft",
            "pip",
            "pytest",
            "pytest-xdist",
            "ruff",
            "tomli",
        ],
    },
    entry_points={
        "console_scripts": ["vllm-hijack = vllm_hijack.cli:main"],
        "vllm_hijack.patches": ["builtin = vllm_hijack_patches"],
    },
    ext_modules=[KERNELS],
    options={"bdist_wheel": {"py_limited_api": "cp39"}},
    cmdclass={"build_py": BuildWithHook},
)
