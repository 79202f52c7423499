"""What the manual names exists: its links, its commands and their flags, and the error codes."""

import re

import click
import pytest

from slackwater._cli import main
from tests.support.manual import PAGES, ROOT, blocks, invocations, prose


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield ((ROOT / page).parent / path).resolve() if path else ROOT / page, anchor


def find_command(words):
    """The command that `words` begin with, and the words that are left for it."""
    command = main
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        name, *words = words
        command = command.get_command(click.Context(command), name)
        assert command, f"there is no command {name}"
    return command, words


def flags_of(command):
    flags = {flag for param in command.params for flag in (*param.opts, *param.secondary_opts)}
    return flags | {"--help", "-h"}


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), f"{target}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert {ROOT / page for page in PAGES[1:]} <= {target for target, _ in links("README.md")}


@pytest.mark.parametrize("page", PAGES)
def test_each_command_exists_with_its_flags(page):
    scripts = [code for language, code in blocks(page) if language == "sh"]
    for script in [*scripts, *re.findall(r"`(slackwater [a-z][^`\n]*)`", prose(page))]:
        for words in invocations(script):
            command, rest = find_command(words)
            named = {found[1] for word in rest if (found := re.match(r"\[?(--?[a-z][\w-]*)", word))}
            assert named <= flags_of(command), script


def test_each_code_of_a_refusal_is_explained():
    sources = "".join(path.read_text() for path in (ROOT / "app").rglob("*.py"))
    raised = set(re.findall(r'\bcode="(\w+)"', sources))
    assert len(raised) > 30
    assert raised - set(re.findall(r"`(\w+)`", prose("docs/api.md"))) == set()
