"""The rules of the layout that import-linter cannot hold."""

import ast
import pkgutil
import re
from collections import Counter, defaultdict

import pytest

from tests.databases import ON_BOTH
from tests.support.lab import ROOT

SOURCE, TESTS = ROOT / "src" / "dibs", ROOT / "tests"
MOST_MODULES = 20

# The folders of tests whose subject is not a package of the source.
NAMED_OTHERWISE = {
    "unit/checks",  # the checks of tests/checks
    "live/programs",  # other people's programs, run under dibs
}


def crowded_folders(source):
    """`model` may be of any size, since its files are nouns that are found by name."""
    sizes = Counter(str(path.parent.relative_to(source)) for path in source.rglob("*.py"))
    return {name: size for name, size in sizes.items() if size > MOST_MODULES and name != "model"}


def classes_defined_twice(source):
    """Each back end and each kind of store has names of its own, which may be used elsewhere."""
    files = defaultdict(list)
    for path in sorted(source.rglob("*.py")):
        file = path.relative_to(source)
        folder = "/".join(file.parent.parts[:2])
        has_own_names = folder.startswith(("backends/", "store/sqlite", "store/postgres"))
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                files[node.name, folder if has_own_names else None].append(str(file))
    return {name: found for (name, _), found in files.items() if len(found) > 1}


def folders_named_after_no_package(tests, source):
    found = set()
    for top in (tests / "unit", tests / "live"):
        for path in top.rglob("test_*.py"):
            if not (source / path.parent.relative_to(top) / "__init__.py").exists():
                found.add(str(path.parent.relative_to(tests)))
    return found


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_no_folder_has_more_than_twenty_modules():
    assert crowded_folders(SOURCE) == {}


def test_a_crowded_folder_is_noticed(tmp_path):
    sizes = {"full": 20, "full/over": 21, "model": 21}
    files = {f"{folder}/m{n}.py": "" for folder, size in sizes.items() for n in range(size)}
    assert crowded_folders(write(tmp_path, files)) == {"full/over": 21}


def test_no_public_class_name_is_defined_twice():
    assert classes_defined_twice(SOURCE) == {}


@pytest.mark.parametrize(
    ("first", "second", "is_noticed"),
    [
        ("api/a.py", "model/a.py", True),
        ("backends/a.py", "store/a.py", True),
        ("backends/kubernetes/a.py", "backends/kubernetes/pods/a.py", True),
        ("backends/kubernetes/a.py", "model/a.py", False),
        ("store/postgres/a.py", "store/sqlite/a.py", False),
    ],
)
def test_a_second_class_of_one_name_is_noticed(tmp_path, first, second, is_noticed):
    write(tmp_path, dict.fromkeys([first, second], "class Job: ...\nclass _Own: ..."))
    assert classes_defined_twice(tmp_path) == ({"Job": [first, second]} if is_noticed else {})


def test_the_folders_of_tests_are_named_after_packages():
    assert folders_named_after_no_package(TESTS, SOURCE) == NAMED_OTHERWISE


def test_every_file_that_is_to_run_on_both_databases_exists():
    assert [name for name in ON_BOTH if not (TESTS / name).exists()] == []


@pytest.mark.parametrize("folder", ["benchmarks", "scripts", "tests/checks"])
def test_programs_that_the_suite_does_not_run_import_only_what_exists(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] in ("dibs", "tests"):
                for alias in node.names:
                    pkgutil.resolve_name(f"{node.module}.{alias.name}")


def test_the_architecture_page_names_only_files_that_exist():
    page = (ROOT / "docs/dev/architecture.md").read_text()
    paths = re.findall(r"`(\w+/[\w/.]+)`", page)
    assert len(paths) > 20
    assert [path for path in paths if not (SOURCE / path).exists()] == []
