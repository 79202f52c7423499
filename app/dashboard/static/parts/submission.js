// Upload a file and start a batch, from a button or by dropping the file on any page.
import { get } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { bytes } from "../lib/format.js";
import { ask, bar, field, toast } from "../lib/widgets.js";
import { Start } from "./start.js";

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
      h("b", "Drop a JSONL or CSV file here to run it"),
      h("p.muted", "Requests as in OpenAI's Batch API, or a table with a prompt for its rows."),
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

async function offer(known, files) {
  if (!known) return toast("bad", "Sign in before you drop a file.");
  if (files.length > 1) return toast("bad", "A batch is one file. Drop them one at a time.");
  const [file] = files;
  if (!file) return;
  // The contract may have changed the classes since the page was loaded.
  const viewer = (await get("dashboard/viewer").catch(() => null)) ?? known;
  const isTable = /\.[ct]sv$/i.test(file.name);
  const limit = isTable ? viewer.max_table_bytes : viewer.max_file_bytes;
  if (file.size > limit) {
    return toast("bad", `The file has ${bytes(file.size)}, and the limit is ${bytes(limit)}.`);
  }
  const progress = h("div");
  const start = new Start(file, isTable, (share) =>
    patch(
      progress,
      bar(
        { role: "progressbar", "aria-label": "Upload", "aria-valuenow": Math.round(100 * share) },
        ["batch", share],
      ),
    ),
  );
  ask({
    title: "Start a batch",
    content: [
      h("p", h("b", file.name), h("span.muted", ` ${bytes(file.size)}`)),
      ...(isTable ? promptFields() : []),
      field(
        "Name",
        h("input", { name: "name", maxlength: 255, autocomplete: "off" }),
        "Optional, and unique in your tenant.",
      ),
      classField(viewer),
      field("Window", h("input", { name: "window", value: "24h", required: true })),
      progress,
    ],
    confirm: "Start",
    async action(fields) {
      location.hash = `#/batches/${await start.send(fields)}`;
    },
    onDismiss: () => start.undo().catch((error) => toast("bad", error.message)),
  });
}

function classField({ classes, default_class: chosen }) {
  const option = ([name, intent]) =>
    h("option", { value: name, selected: name === chosen }, intent ? `${name}: ${intent}` : name);
  return field("Class", h("select", { name: "queue_class" }, Object.entries(classes).map(option)));
}

function promptFields() {
  return [
    field(
      "Prompt",
      h("textarea", { name: "prompt", rows: 4, required: true, placeholder: "Classify: {text}" }),
      "Each row gets this prompt, with its cells in place of the column names in braces.",
    ),
    h(
      "div.pair",
      field("Model", h("input", { name: "model", placeholder: "The only one served" })),
      field("Token limit", h("input", { name: "max_tokens", type: "number", min: 1, value: 256 })),
    ),
  ];
}
