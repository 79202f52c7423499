// Upload a file and start a batch, from a button or by dropping the file anywhere on the page.
import { get, post, upload } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { bytes } from "../lib/format.js";
import { ask, bar, field, toast } from "../lib/widgets.js";

export function dropZone(view) {
  const onchange = () => {
    offer(view, [...picker.files]);
    picker.value = "";
  };
  const picker = h("input", { type: "file", hidden: true, onchange });
  const zone = h(
    "div.drop-zone",
    h(
      "div",
      h("b", "Drop a JSONL or CSV file here to run it"),
      h("p.muted", "Requests as in OpenAI's Batch API, or a table with a prompt for its rows."),
    ),
    h("button.primary", { onclick: () => picker.click() }, "Choose a file"),
    picker,
  );
  const on = (name, handle) => {
    const withFiles = (event) => {
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      zone.classList.toggle("over", name === "dragover");
      if (!document.querySelector("dialog")) handle?.(event);
    };
    document.addEventListener(name, withFiles, { signal: view.signal });
  };
  on("dragover");
  on("dragleave");
  on("drop", (event) => offer(view, [...event.dataTransfer.files]));
  return zone;
}

async function offer(view, files) {
  if (files.length > 1) return toast("bad", "A batch is one file. Drop them one at a time.");
  const [file] = files;
  if (!file) return;
  // The contract may have changed the classes since the page was loaded.
  const viewer = (await get("dashboard/viewer").catch(() => null)) ?? view.viewer;
  const isTable = /\.[ct]sv$/i.test(file.name);
  const limit = isTable ? viewer.max_table_bytes : viewer.max_file_bytes;
  if (file.size > limit) {
    return toast("bad", `The file has ${bytes(file.size)}, and the limit is ${bytes(limit)}.`);
  }
  const [closed, progress] = [new AbortController(), h("div")];
  const option = (name) => h("option", { selected: name === viewer.default_class }, name);
  const showProgress = (share) =>
    patch(
      progress,
      bar(
        { role: "progressbar", "aria-label": "Upload", "aria-valuenow": Math.round(100 * share) },
        ["batch", share],
      ),
    );
  let stored;
  const dialog = ask({
    title: "Start a batch",
    content: [
      h("p", h("b", file.name), h("span.muted", ` ${bytes(file.size)}`)),
      ...(isTable ? promptFields() : []),
      field(
        "Name",
        h("input", { name: "name", maxlength: 255, autocomplete: "off" }),
        "Optional, and unique in your tenant.",
      ),
      h(
        "div.pair",
        field("Class", h("select", { name: "queue_class" }, viewer.classes.map(option))),
        field("Window", h("input", { name: "window", value: "24h", required: true })),
      ),
      progress,
    ],
    confirm: "Start",
    async action({ name, queue_class, window, prompt, model, max_tokens }) {
      // A name that is refused does not cost a second upload.
      stored ??= await upload(file, showProgress, closed.signal);
      const requests = isTable
        ? await post("dashboard/table", {
            file_id: stored.id,
            prompt,
            model: model.trim() || null,
            max_tokens: Number(max_tokens) || null,
          })
        : { file_id: stored.id };
      const batch = await post("v1/batches", {
        input_file_id: requests.file_id,
        completion_window: window.trim(),
        metadata: { ...requests.metadata, queue_class },
        slackwater: { name: name.trim() || null },
      });
      location.hash = `#/batches/${batch.id}`;
    },
  });
  dialog.addEventListener("close", () => closed.abort());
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
