#!/usr/bin/env python3
"""Checks the public API against its snapshot in api/, one declaration a line.

A line that is gone breaks users. New lines are recorded with --update. The docs are built with
every feature, so this runs cargo under with-cuda.
"""

import argparse
import html
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CRATES = {
    # An example brings in the tests' dependencies, so that candle's CUDA kernels are not rebuilt.
    "candle-logsumexp-bound": ["--features", "nvtx", "--lib", "--example", "profile"],
    "cuda-toolchains": [],
}
DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.DOTALL)
HEADER = re.compile(
    r'<section id="[^"]*" class="([^"]*)">.*?class="code-header">(.*?)</h[34]>', re.DOTALL
)
# Other automatic traits, and the derived markers, vary with the compiler.
UNSTABLE_TRAIT = re.compile(r"\b(Freeze|Unpin|UnsafeUnpin|(Ref)?UnwindSafe|Structural\w+) for ")


def plain(markup: str) -> str:
    text = html.unescape(re.sub(r"<summary.*?</summary>|<[^>]*>", "", markup.replace("<div", " <")))
    return " ".join(text.split())


def promise(declaration: str) -> str:
    """Leaves out what may change freely. A trait's provided methods have lines of their own."""
    declaration = declaration.replace("(/* private fields */);", " { /* private fields */ }")
    return re.sub(r"// Provided methods? .*", "}", declaration)


def declarations(page: Path, docs: Path) -> set[str]:
    markup = page.read_text().split('id="blanket-implementations"')[0]
    lines: list[str] = []
    for found in DECLARATION.findall(markup):
        # Such a type may gain members, so each is a line of its own.
        lines += map(plain, found.splitlines() if "#[non_exhaustive]" in found else [found])
    lines += [plain(found) for kind, found in HEADER.findall(markup) if "trait-impl" not in kind]
    item = "::".join([*page.relative_to(docs).parts[:-1], page.name.split(".")[1]])
    return {f"{item}: {promise(line)}" for line in lines if not UNSTABLE_TRAIT.search(line)}


def public_api(crate: str, flags: list[str]) -> set[str]:
    environment = {**os.environ, "RUSTDOCFLAGS": "-D warnings"}
    command = ["cargo", "doc", "--quiet", "--no-deps", "--package", crate, *flags]
    subprocess.run([ROOT / "scripts/with-cuda", *command], cwd=ROOT, env=environment, check=True)
    docs = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "doc" / crate.replace("-", "_")
    pages = re.findall(r'<li><a href="([\w/]+\.\w+\.html)"', (docs / "all.html").read_text())
    return {line for page in pages for line in declarations(docs / page, docs)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true", help="record additions")
    update = parser.parse_args().update
    status = 0
    for crate, flags in CRATES.items():
        path = ROOT / "api" / f"{crate}.txt"
        recorded, current = set(path.read_text().splitlines()), public_api(crate, flags)
        if update:
            recorded |= current
            path.write_text("".join(f"{line}\n" for line in sorted(recorded)))
        for line in sorted(recorded ^ current):
            verdict = "gone, which breaks users" if line in recorded else "new: run with --update"
            print(f"{crate}: {line}\n  is {verdict}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
