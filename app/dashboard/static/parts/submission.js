// Upload a file, from a button or by dropping it on any page.
import { once, upload } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { bytes } from "../lib/format.js";
import { ask, bar, toast } from "../lib/widgets.js";
import { askToStart } from "./start.js";

export const isTable = (filename) => /\.(csv|tsv|xlsx)$/i.test(filename);

export function dropZone(view) {
  const onchange = () => {
    offer(view.viewer, [...picker.files]);
    picker.value = "";
  };
  const picker = h("input", { type: "file", hidden: true, onchange });
  return h(
    "div.drop-zone",
    h(
      "div",
      h("b", "Drop a file here to run it"),
      h("p.muted", "A CSV file or a workbook, to ask of each row. Or JSONL, as in OpenAI's Batch API."),
    ),
    h("button.primary", { onclick: () => picker.click() }, "Choose a file"),
    picker,
  );
}

/** Without this, the browser would leave the dashboard and open the file. */
export function acceptDrops(currentViewer) {
  for (const name of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(name, (event) => {
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      document.querySelector(".drop-zone")?.classList.toggle("over", name === "dragover");
      if (name === "drop") offer(currentViewer(), [...event.dataTransfer.files]);
    });
  }
}

function offer(viewer, files) {
  const [file] = files;
  if (!file) return;
  const refusal = refusalOf(viewer, files);
  if (refusal) return toast("bad", refusal);

  const [key, progress] = [once(), h("div")];
  const subject = h("div", h("p", h("b", file.name), h("span.muted", ` ${bytes(file.size)}`)), progress);
  const show = (share) => {
    const attributes = { role: "progressbar", "aria-label": "Upload" };
    patch(progress, bar({ ...attributes, "aria-valuenow": Math.round(100 * share) }, ["batch", share]));
  };
  const store = async (signal) => ({ file_id: (await upload(file, key, show, signal)).id });
  if (!isTable(file.name)) return askToStart(viewer, subject, store);

  const dismissed = new AbortController();
  ask({
    title: "Upload a table",
    content: subject,
    confirm: "Upload",
    async action() {
      location.hash = `#/tables/${(await store(dismissed.signal)).file_id}`;
    },
    onDismiss: () => dismissed.abort(),
  })?.requestSubmit();
}

function refusalOf(viewer, [file, another]) {
  if (!viewer) return "Sign in before you drop a file.";
  if (another) return "A batch is one file. Drop them one at a time.";
  if (/\.(xls|xlsb|xlsm|ods|numbers)$/i.test(file.name)) {
    return `Save ${file.name} as .xlsx or .csv, and drop that.`;
  }
  const limit = isTable(file.name) ? viewer.max_table_bytes : viewer.max_file_bytes;
  if (file.size > limit) return `The file has ${bytes(file.size)}, and the limit is ${bytes(limit)}.`;
}
