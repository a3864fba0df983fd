"""Batch files with the characters that word processors and web pages put in."""

import re

import pytest

from support import assert_same

CLEAN = """\
defaults: {check: true}
jobs:
  # A comment.
  - op: axpby
    inputs: [x.npy, y.npy]
    alpha: -2
    output: "a.npy" # Another.
  - {op: add, inputs: [a.npy, 1], output: b.npy}
  - op: gen
    shape: 2
    output: c.npy # A third.
"""


def assert_clean_or_blamed(batch, text, character, **how):
    line = text[: text.index(character)].count("\n") + 1
    batch.text(text, **how)
    if re.search(rf"#[^\n]*{character}", text):
        assert batch.statuses("--dry-run") == "skipped skipped skipped"
    else:
        message = batch.refusal()
        assert f"batch.yaml:{line}: " in message and f"U+{ord(character):04X}" in message, text


@pytest.mark.parametrize("space", "\u00a0\u202f\u3000")
def test_any_one_space_is_blamed_on_its_line(batch, space):
    for found in re.finditer(" ", CLEAN):
        assert_clean_or_blamed(batch, CLEAN[: found.start()] + space + CLEAN[found.end() :], space)


@pytest.mark.parametrize("character", "\u00a0\u200b\u200e")
def test_a_blank_at_the_end_of_any_line_is_blamed_on_it(batch, character):
    for found in re.finditer("\n", CLEAN):
        assert_clean_or_blamed(batch, CLEAN[: found.start()] + character + CLEAN[found.start() :], character)


@pytest.mark.parametrize("how", [{}, {"encoding": "utf-16", "newline": "\r\n"}], ids=["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("plain", "pasted"),
    [
        ('"a.npy"', "\u201ca.npy\u201d"),
        ("-2", "\u22122"),
        ("-2", "\u20132"),
        ("- op: gen", "\u2013 op: gen"),
        ("- op: axpby", "\u2022 op: axpby"),
        (": 2", "\uff1a2"),
        (", y", "\uff0cy"),
        ("c.npy", "\u200bc.npy"),
        ("  - {", "\u00a0\n  - {"),
    ],
)
def test_other_characters_are_named(batch, plain, pasted, how):
    assert_clean_or_blamed(batch, CLEAN.replace(plain, pasted), pasted[0], **how)


def test_a_name_may_hold_them(batch):
    batch.jobs(
        "op: add, inputs: [x.npy, 1], output: 9\u202fAM\u2013l\u2019a.npy", "op: gen, shape: 2, output: '\u00a0'"
    )
    batch.run()
    assert_same(batch.load("9\u202fAM\u2013l\u2019a.npy"), batch.x + 1)
    assert batch.has("\u00a0")
