"""Reading and saving a table without a service: each row's answer is its prompt."""

import json

from slackwater._shared.requests.inputs import Template, write_requests
from slackwater._shared.tables.opening import open_table
from slackwater._shared.tables.saving import save_table


def bodies(source, prompt, first=None, endpoint=None, **options):
    lines, template = [], Template.of({"endpoint": endpoint}, prompt)
    write_requests(open_table(source, **options), template, first, lines.append)
    return [json.loads(line)["body"] for line in lines]


def prompts(source, prompt="{text}", **options):
    return [body["messages"][-1]["content"] for body in bodies(source, prompt, **options)]


def rows(source, **options):
    table = open_table(source, **options)
    return list(table.rows(table.columns))


def save(source, target):
    table = open_table(source).having(["text"])
    answers = ({"answer": text, "error": None} for text in prompts(table))
    save_table(table, {"answer": "string", "error": "string"}, answers, target)
