// The state of the backends, and the switches that stop batch work on them.
import { post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, sentence } from "../lib/format.js";
import { button, notice, pill, prose, table } from "../lib/widgets.js";

const SIGHTS = {
  plugin: "Paced inside vLLM, by the plugin",
  gateway: "Paced from outside, with the gateway's word of each chat",
  metrics: "Paced from outside, by vLLM's metrics",
  load: "Paced from outside, by the number of requests at the engine",
  replicas: "Paced from outside, by its own timings",
  timings: "Paced from outside, by its own timings",
};
const TROUBLES = {
  backend_down: "Down",
  backend_hung: "Hung",
  backend_unauthorized: "Key refused",
  model_unavailable: "Model missing",
};

/** Without a backend it is the hold of all. Each switch ends only the hold that it began. */
export function holdSwitch(view, label, held, backend) {
  const onclick = view.act(async () => {
    if (held) await post("slackwater/v1/release", { backend, only: "hold" });
    else await post("slackwater/v1/hold", { backend });
  });
  const attributes = { role: "switch", "aria-checked": String(held), "aria-label": label, onclick };
  return h("button.switch", attributes, h("span.track"), !backend && label);
}

/** A button for each stop that has no switch. */
function releases(view, { name, group, stops }) {
  const end = (label, backend, only) =>
    button(label, view.act(() => post("slackwater/v1/release", { backend, only }).then(() => {})));
  return [
    stops.includes("hold:group") && end(`Release ${group}`, group, "hold"),
    stops.includes("drain:group") && end(`End the drain of ${group}`, group, "drain"),
    stops.includes("drain:own") && end("End its drain", name, "drain"),
  ];
}

function statePill({ state, reachable, dispatching, reason, kind }) {
  if (reachable === null && kind !== "held") return pill("quiet", reason ? "Unknown" : "Not reached yet");
  if (reachable === false || (dispatching && kind === "trouble")) {
    return pill("bad", TROUBLES[reason] ?? "Failing");
  }
  if (kind === "held") return pill("held", sentence(state));
  if (!dispatching) return pill("quiet", "Idle");
  if (kind === "back_off") return pill("warn", "Backing off");
  return pill("busy", state === "ramping" ? "Ramping up" : "Working");
}

export function backendTable(view, backends, chosen) {
  const row = (backend) => ({
    key: backend.name,
    class: backend === chosen && "chosen",
    cells: [
      h(
        "a.name",
        {
          href: view.with({ backend: backend.name }),
          "aria-current": backend === chosen && "true",
        },
        backend.name,
      ),
      backend.models.join(", "),
      h("div.controls", statePill(backend), releases(view, backend)),
      count(backend.figures.chat_sequences),
      count(backend.figures.open_sequences),
      holdSwitch(view, `Hold ${backend.name}`, backend.stops.includes("hold:own"), backend.name),
    ],
  });
  const columns = [
    "Backend",
    ["Models", "wide muted"],
    "State",
    ["Chats", "number"],
    ["Batch", "number"],
    ["Hold", "number"],
  ];
  return h(
    "section.card.flush.backends",
    { "data-key": "backends", "aria-label": "Backends" },
    table(columns, backends.map(row)),
  );
}

export function backendSummary(backend, queued) {
  const idle = backend.reason === "no_work" && !backend.dispatching;
  const unsent = queued
    ? "What is queued is being read, is paused or held, or is not for this backend"
    : "No batch work to send";
  const message = idle ? unsent : (backend.message ?? "No worker has reported on it yet");
  return h(
    "div.backend",
    h(
      "div.title",
      h("h2", backend.name),
      statePill(backend),
      backend.reachable && h("span.muted.sight", SIGHTS[backend.figures.sight]),
      h("span.muted.models", backend.models.join(", ")),
    ),
    h("p.muted", prose(sentence(message))),
    backend.warnings.map((warning) => notice("warn", prose(sentence(warning)))),
  );
}
