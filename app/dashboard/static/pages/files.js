import { download, get, remove } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { bytes, moment } from "../lib/format.js";
import { ask, button, empty, heading, pager, table } from "../lib/widgets.js";
import { isTable } from "../parts/submission.js";

const ROWS = 25;
const COLUMNS = [["File", "lead"], ["Size", "number"], "Stored", "Expires", "Actions"];

export function files(view) {
  const load = () =>
    Promise.all([get("v1/files", { after: view.query.after, limit: ROWS }), get("dashboard/storage")]);
  view.keepFresh(load, ([page, { used, quota }]) => {
    const rows = page.data.map((file) => row(view, file));
    const room = quota === null ? "" : ` of this key's quota of ${bytes(quota)}`;
    patch(
      view.root,
      heading("Files", `Your tenant uses ${bytes(used)}${room}.`),
      h(
        "section.card.flush",
        { "aria-label": "Files" },
        rows.length ? table(COLUMNS, rows, { stack: true }) : empty("No files"),
        pager(view, "More files", page),
      ),
    );
    return 3000;
  });
}

function row(view, { id, filename, purpose, bytes: size, created_at: stored, expires_at: expiry }) {
  const isResult = purpose === "batch_output";
  const consequence = isResult
    ? "Its batch's results can then be read only from its other result file, if it has one."
    : isTable(filename)
      ? "Its batches keep their answers, but can no longer join them to it."
      : "Its batches run to the end, but cannot be retried.";
  const erase = () =>
    ask({
      title: "Delete this file?",
      content: [h("p", h("b", filename)), h("p", consequence)],
      confirm: "Delete the file",
      dismiss: "Keep it",
      danger: true,
      action: () => remove(`v1/files/${id}`).then(() => view.refresh()),
    });
  return {
    key: id,
    cells: [
      [h("span.name", filename), h("small.muted.id", id)],
      bytes(size),
      moment(stored),
      moment(expiry),
      h(
        "div.controls",
        isTable(filename) && h("a.button", { href: `#/tables/${id}` }, "Open"),
        button("Download", view.act(() => download(id))),
        button("Delete", erase, "risky"),
      ),
    ],
  };
}
