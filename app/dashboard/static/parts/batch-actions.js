import { change, download, downloadMade, get, once, post, remove, whenFree } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { lastAddress } from "../lib/view.js";
import { ask, button, field } from "../lib/widgets.js";
import { hasEnded, isActive } from "./batch-state.js";
import { options } from "./question.js";
import { scheduleFields, scheduleOf } from "./schedule.js";

const FORMATS = { xlsx: "Workbook (.xlsx), in which text stays text", csv: "CSV" };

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

/** What a batch's owner can do with it. `kept` says which of its files are still there. */
export function actions(view, batch, kept) {
  const ours = `slackwater/v1/batches/${batch.id}`;
  const { paused_by: pausers, retried_by: retriedBy, truncated } = batch.slackwater;
  const { failed } = batch.request_counts;

  const reschedule = view.act(async () => {
    ask({
      title: "Change the schedule",
      content: scheduleFields((await get("dashboard/viewer")) ?? view.viewer, batch),
      confirm: "Save",
      action: (fields) => change(ours, scheduleOf(fields, batch)).then(() => view.refresh()),
    });
  });

  function retry(key) {
    // To the service a new limit also means that the answers which hit the old one are repeated.
    const disabled = truncated > 0 && failed > 0;
    const limit = h("input", { name: "max_tokens", type: "number", min: 1, disabled });
    const onchange = (event) => (limit.disabled = !event.target.checked);
    // An answer that has a schema fails if it is cut short.
    const failedByLimit = batch.slackwater.common_errors.some(({ code }) => code === "truncated");
    ask({
      title: "Retry in a new batch",
      content: [
        failed > 0 && h("p", `${plural(failed, "request")} failed or never ran.`),
        truncated > 0 &&
          h(
            "label.check",
            h("input", { type: "checkbox", name: "truncated", checked: !failed, onchange }),
            `${failed ? "Also repeat" : "Repeat"} ${plural(truncated, "answer")} that hit the token limit`,
          ),
        (truncated > 0 || failedByLimit) &&
          field("New token limit", limit, "With the same limit, they will probably be cut short again."),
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
  }

  const saveTable = () =>
    ask({
      title: "Download your table",
      content: [
        h("p", "It has your own columns and the answers. A last column says why a row has none."),
        retriedBy && h("p", h("b", "Its retry has newer answers, which this table lacks.")),
        field("Format", h("select", { name: "suffix" }, options(FORMATS))),
      ],
      confirm: "Download",
      action({ suffix }) {
        const filename = kept.table.filename.replace(/\.\w+$/, `-answers.${suffix}`);
        return whenFree(() => downloadMade(`dashboard/batches/${batch.id}/table?suffix=${suffix}`, filename));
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
      button("Reschedule", reschedule),
      cancelButton(view, `v1/batches/${batch.id}`),
    ];
  }
  if (!hasEnded(batch)) return [];
  const save = (label, fileId, kind) =>
    kept.file_ids.includes(fileId) && button(label, view.act(() => download(fileId)), kind);
  const mayRetry = failed + truncated > 0 && kept.file_ids.includes(batch.input_file_id);
  const isWhole = kept.has_results && (kept.has_source || !batch.slackwater.retry_of);
  const hasTable = kept.table && isWhole && batch.request_counts.total > 0;
  return [
    button("Delete", erase, "risky"),
    retriedBy
      ? h("a.button", { href: `#/batches/${retriedBy}`, "data-key": "retried" }, "Open its retry")
      : mayRetry && button("Retry", () => retry(once())),
    save("Download errors", batch.error_file_id),
    save("Download results", batch.output_file_id, !hasTable && "primary"),
    hasTable && button("Download table", saveTable, "primary"),
  ];
}
