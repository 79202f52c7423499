import { download, once, post, remove } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { lastAddress } from "../lib/view.js";
import { ask, button, field } from "../lib/widgets.js";
import { hasEnded, isActive } from "./batch-state.js";

export function pauseButton(view, path, paused) {
  const onclick = view.act(async () => {
    await post(`${path}/${paused ? "resume" : "pause"}`);
  });
  return button(paused ? "Resume" : "Pause", onclick, null, "pause");
}

export function cancelButton(view, path) {
  const confirm = () =>
    ask({
      title: "Cancel this batch?",
      content: h(
        "p",
        "The answers so far are kept. The rest go to the error file, and a retry can run them later.",
      ),
      confirm: "Cancel the batch",
      dismiss: "Keep it",
      danger: true,
      action: () => post(`${path}/cancel`).then(() => view.refresh()),
    });
  return button("Cancel", confirm, "risky");
}

/** What a batch's owner can do with it. */
export function actions(view, batch) {
  const ours = `slackwater/v1/batches/${batch.id}`;
  const { paused_by: pausers, retried_by: retriedBy, truncated } = batch.slackwater;
  const change = (path, body) => post(path, body).then(() => view.refresh());

  const extend = () =>
    ask({
      title: "Give it more time",
      content: field(
        "Window",
        h("input", { name: "completion_window", value: batch.completion_window, required: true }),
        "The whole of it, from the batch's creation: up to 30d.",
      ),
      confirm: "Extend",
      action: (fields) => change(`${ours}/extend`, fields),
    });
  const retry = (key) =>
    ask({
      title: "Retry in a new batch",
      content: [
        h("p", `${plural(batch.request_counts.failed, "request")} failed or never ran.`),
        truncated > 0 &&
          h(
            "label.check",
            h("input", { type: "checkbox", name: "truncated" }),
            `Also repeat ${plural(truncated, "answer")} that hit the token limit`,
          ),
        truncated > 0 &&
          field(
            "New token limit",
            h("input", { name: "max_tokens", type: "number", min: 1 }),
            "Optional. With the same limit, they will probably be cut short again.",
          ),
      ],
      confirm: "Retry",
      async action(fields) {
        const wanted = {
          truncated: "truncated" in fields,
          max_tokens: Number(fields.max_tokens) || null,
        };
        const next = await post(`${ours}/retry`, wanted, key);
        location.hash = `#/batches/${next.id}`;
      },
    });

  const erase = () =>
    ask({
      title: "Delete this batch?",
      content: [
        h("p", "Its results go with it. This cannot be undone."),
        h(
          "label.check",
          h("input", { type: "checkbox", name: "with_input" }),
          "Also delete its input file, unless another batch has it",
        ),
      ],
      confirm: "Delete the batch",
      dismiss: "Keep it",
      danger: true,
      async action(fields) {
        await remove(`${ours}?with_input=${"with_input" in fields}`);
        location.hash = lastAddress("/batches");
      },
    });

  if (isActive(batch)) {
    return [
      !pausers.includes("operator") && pauseButton(view, ours, pausers.includes("owner")),
      button("Extend", extend),
      cancelButton(view, `v1/batches/${batch.id}`),
    ];
  }
  if (!hasEnded(batch)) return [];
  const save = (label, fileId, kind) =>
    fileId && button(label, view.act(() => download(fileId)), kind);
  return [
    button("Delete", erase, "risky"),
    retriedBy
      ? h("a.button", { href: `#/batches/${retriedBy}`, "data-key": "retried" }, "Open its retry")
      : batch.request_counts.failed + truncated > 0 && button("Retry", () => retry(once())),
    save("Download errors", batch.error_file_id),
    save("Download results", batch.output_file_id, "primary"),
  ];
}
