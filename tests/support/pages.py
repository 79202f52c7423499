"""Finding things on the dashboard's pages, as a user would."""

import json


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def status(page):
    return page.locator("h1 .pill")


def drop(page, name, content):
    files = page.evaluate_handle(
        """([name, text]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([text], name));
            return transfer;
        }""",
        [name, content.decode()],
    )
    page.dispatch_event("main", "drop", {"dataTransfer": files})


def downloaded(page, label):
    with page.expect_download() as download:
        button(page, label).click()
    return [json.loads(line) for line in download.value.path().read_text().splitlines()]
