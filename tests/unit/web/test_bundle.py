"""The dashboard's modules use only what their bundle can stand for."""

import re
from graphlib import TopologicalSorter

from dibs.web.bundle import BUNDLE, bundled
from dibs.web.site import site_files


def served_scripts():
    files = {path.split("/", 3)[3]: file for path, file in site_files().items() if ".js" in path}
    return {name: file.content.decode() for name, file in files.items()}


def test_no_import_or_export_is_left_inside_the_bundle_and_its_modules_form_no_cycle():
    _, makers = served_scripts()[BUNDLE].split("const makers = {\n")
    assert re.findall(r"(?m)^(?:import|export)\b.*", makers) == []
    _, *parts = re.split(r'(?m)^"(.+)"\(\) \{$', makers)
    needs = {
        name: re.findall(r'sharedModule\("(.+?)"\)', body)
        for name, body in zip(parts[::2], parts[1::2], strict=True)
    }
    assert "core/api.js" in needs["core/session.js"]
    assert set(TopologicalSorter(needs).static_order()) == needs.keys()


def test_a_page_takes_shared_modules_from_the_bundle_and_other_pages_from_their_files():
    page = 'import { a } from "../../core/a.js";\nimport { b } from "./b.js";\n'
    served = bundled({"pages/admin/p.js": page, "core/a.js": "export const a = 1;\n"})
    assert served["pages/admin/p.js"] == (
        'import { sharedModule } from "../../parts/all.js"; '
        'const { a } = sharedModule("core/a.js");\nimport { b } from "./b.js";\n'
    )
    assert served["core/a.js"].endswith('export const { a } = sharedModule("core/a.js");\n')
