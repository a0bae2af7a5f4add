"""Each page's Python examples run as written, in order and in one namespace."""

import re
import textwrap
from pathlib import Path

import pytest
import transformers

import fnllm
from fnllm.config import options
from fnllm.models.checkpoint import hub
from tests import adapters, engines, marks

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^ *```python\b.*\n((?s:.*?))(?:^ *```|\Z)", re.MULTILINE)
PAGES = [
    path.relative_to(ROOT).as_posix()
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(path.read_text("utf-8"))
]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The fixture that stands in for each of the Hub's models.
STAND_INS = {
    SMOL: "tiny",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "tiny",
    "Qwen/Qwen3-30B-A3B": "tiny",
    "google/gemma-3-1b-it": "gemma",
    "ibm-granite/granite-4.0-h-350m": "granite",
}
# These pages' engines share no program with another test, so they are slow even at one size.
APART = {f"docs/{x}.md" for x in ("distributed", "lora", "memory", "models", "scheduling")}
# So are those that compile a pure step or a scheduler of their own.
SLOW = APART | {f"docs/{x}.md" for x in ("simulation", "step", "tracing", "training")}
FEW_PROGRAMS = {"max_model_len": 512, "max_num_batched_tokens": 8, "num_scheduler_steps": 1}


def write_adapters(*folders):
    for seed, folder in enumerate(folders):
        adapters.write(Path(folder), hub.find(SMOL), seed)


def write_traces(*folders):
    for folder in folders:
        with fnllm.Engine(SMOL, trace=folder) as engine:
            engine.generate(["a", "b"], fnllm.SamplingParams(max_tokens=4, seed=0))


def write_workload(name):
    rows = [f"2024-01-31 12:00:0{i},{100 + i},20" for i in range(4)]
    Path(name).write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))


# The files that a page takes its reader to have.
FILES = {
    "docs/lora.md": lambda: write_adapters("adapters/sql", "adapters/chat"),
    "docs/simulation.md": lambda: write_workload("azure.csv"),
    "docs/tracing.md": lambda: write_traces("tests/traces/rush-hour", "rank0", "rank1"),
}


@pytest.fixture
def stand_ins(request, monkeypatch):
    def download(name):
        assert name in STAND_INS, "it needs an entry in STAND_INS"
        return request.getfixturevalue(STAND_INS[name])

    monkeypatch.setattr(hub, "_download_settings", download)
    monkeypatch.setattr(hub, "_download_weights", download)
    read = transformers.AutoTokenizer.from_pretrained
    monkeypatch.setattr(
        transformers.AutoTokenizer, "from_pretrained", lambda x, **more: read(hub.find(x), **more)
    )


@pytest.fixture
def sizes(page, tiny, monkeypatch):
    """Sizes that an example leaves open are the other tests', whose programs are in the cache."""
    defaults = engines.options(tiny, **FEW_PROGRAMS if page in APART else {})
    original = options.parse

    def parse(keywords, kind=options.EngineOptions):
        known = {name: x for name, x in defaults.items() if name in options.names(kind)}
        return original(known | keywords, kind)

    monkeypatch.setattr(options, "parse", parse)


def run(path):
    text, namespace = path.read_text("utf-8"), {"__name__": "__main__"}
    try:
        for block in BLOCK.finditer(text):
            # With these blank lines, a traceback has the page's line numbers.
            source = "\n" * text.count("\n", 0, block.start(1)) + textwrap.dedent(block[1])
            before = dict(namespace)
            exec(compile(source, path, "exec"), namespace)
            for name, x in list(namespace.items()):
                if name.startswith("test_") and callable(x) and x is not before.get(name):
                    x()
    finally:
        for x in namespace.values():
            if isinstance(x, fnllm.Engine | fnllm.PrefillWorker):
                x.close()


@pytest.mark.usefixtures("stand_ins", "sizes")
@pytest.mark.parametrize("page", [marks.slow(x) if x in SLOW else x for x in PAGES])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page in FILES:
        FILES[page]()
    run(ROOT / page)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda x: x.name
)
def test_every_link_has_a_target(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), path
