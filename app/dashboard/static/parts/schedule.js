// The fields that say when a batch is to run: its deadline, its window and its class.
import { h } from "../lib/dom.js";
import { field } from "../lib/widgets.js";

const UNIT_SECONDS = { d: 86400, h: 3600, m: 60, s: 1 };

const windowSeconds = (text) =>
  [...text.matchAll(/(\d+)\s*([dhms])/g)].reduce((sum, [, n, unit]) => sum + n * UNIT_SECONDS[unit], 0);

/** As a datetime-local input spells it. */
function localTime(seconds) {
  const offset = 60 * new Date(seconds * 1000).getTimezoneOffset();
  return new Date((seconds - offset) * 1000).toISOString().slice(0, 16);
}

/** For a new batch, or with the present values of one that runs. */
export function scheduleFields({ classes, default_class: defaultClass }, batch) {
  const chosen = batch?.slackwater.queue_class ?? defaultClass;
  const window = h("input", {
    name: "completion_window",
    value: batch?.completion_window ?? "24h",
    required: true,
  });
  const deadline = h("input", {
    name: "deadline",
    type: "datetime-local",
    value: batch && hasOwnDeadline(batch) && localTime(batch.slackwater.deadline),
    // The service refuses a deadline after the end of the window.
    onchange() {
      const needed = new Date(deadline.value) / 1000 - (batch?.created_at ?? Date.now() / 1000);
      if (needed > windowSeconds(window.value)) window.value = `${Math.ceil(needed / 86400)}d`;
    },
  });
  const option = ([name, intent]) =>
    h("option", { value: name, selected: name === chosen }, intent ? `${name}: ${intent}` : name);
  // A full class may have moved the batch into one that its key cannot ask for.
  const options = Object.entries({ ...classes, ...(chosen && { [chosen]: classes[chosen] }) });
  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  return [
    h(
      "div.pair",
      field("Deadline", deadline, `Optional, in ${zone}. A batch that misses it carries on.`),
      field("Window", window, "After this long from its start, unfinished work expires. Up to 30d."),
    ),
    field("Class", h("select", { name: "queue_class" }, options.map(option))),
  ];
}

export const hasOwnDeadline = (batch) => batch.slackwater.deadline !== batch.expires_at;

/** What those fields hold, as the API takes it. Of a running batch, only what has changed. */
export function scheduleOf({ deadline, completion_window: window, queue_class: name }, batch) {
  const wanted = {
    deadline: deadline ? new Date(deadline).toISOString() : null,
    completion_window: window.trim(),
    queue_class: name,
  };
  if (!batch) return wanted;
  if (deadline === (hasOwnDeadline(batch) ? localTime(batch.slackwater.deadline) : "")) {
    delete wanted.deadline;
  }
  if (name === batch.slackwater.queue_class) delete wanted.queue_class;
  return wanted;
}
