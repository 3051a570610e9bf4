import shutil
import sys

import pytest

from support.command import CHECKOUT, SMALL, run_command, run_suite, write_implementation

SOURCES = ("pyproject.toml", "README.md", "tolerances.toml", ".gitignore", "src", "goldens", "kernels", "suites")


def succeed(directory, *command):
    assert run_command(directory, *command).code == 0


def from_the_sdist(source):
    succeed(source, sys.executable, "-m", "build", "--no-isolation")  # which builds the wheel from the sdist
    return next(source.glob("dist/*.whl"))


def from_git(source):
    succeed(source, "git", "init", "--quiet")
    succeed(source, "git", "add", ".")
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    succeed(source, "git", *author, "commit", "--quiet", "--message=Test")
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [from_the_sdist, from_git])
def test_it_works_installed_outside_the_checkout(tmp_path, package):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    succeed(CHECKOUT, "cp", "-RP", *SOURCES, source)
    pip = (sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--no-compile")
    succeed(tmp_path, *pip, "--target", site, package(source))
    shutil.rmtree(source)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "kernelproof"}
    assert "pytest11" not in next(site.glob("*.dist-info/entry_points.txt")).read_text()

    result = run_command(
        tmp_path,
        site / "bin/kernelproof",
        "run",
        *SMALL,
        "-k",
        "options",
        "-n0",
        "--report",
        "out",
        PYTHONPATH=str(site),
    )
    assert result.code == 0
    assert f"rootdir: {site}" in result.output
    assert (result.report["implementation"], result.report["interpreter"]) == ("kernelproof", True)


def test_a_project_and_the_suite_leave_each_other_alone(tmp_path, file):
    file("[pytest]\naddopts = -k theirs --strict-markers\nfilterwarnings = error\n", "pytest.ini")
    file("open('loaded', 'w').close()\n", "conftest.py")
    file("def test_theirs(pytestconfig):\n    assert not hasattr(pytestconfig.option, 'impl')\n", "test_theirs.py")
    write_implementation(tmp_path, name="build.py")  # an installed package has this name too
    before = set(tmp_path.iterdir())
    result = run_suite(tmp_path, "", "--impl", "build", "-n1")
    assert (result.code, result.cases) == (0, {"passed": 7})
    assert {path.name for path in set(tmp_path.iterdir()) - before} - {"__pycache__"} == {"mine.py", "out"}
    assert run_command(tmp_path, sys.executable, "-m", "pytest").code == 0
